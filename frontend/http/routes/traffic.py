"""The routes `/admin/requests` and `/admin/activity`, which show this frontend's recent traffic."""

import re
import time
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from baton.frontend.http.routes.router import describe_plan, rounded
from baton.frontend.telemetry.activity import ACTIVITY_S, Durations, Tally
from baton.frontend.telemetry.history import HISTORY_LENGTH, Handover, RequestRecord
from baton.frontend.telemetry.monitor import Monitor
from baton.frontend.telemetry.waterfall import frontend_ms, stages
from baton.frontend.text.request import Json
from baton.runtime.timing import now_ms


def traffic_routes(monitor: Monitor, trace_url: str | None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/requests")
    async def list_requests(limit: Annotated[int, Query(ge=0, le=HISTORY_LENGTH)] = 50) -> Json:
        """List the latest of the last 1,000 requests, newest first, without plans and stages."""
        return {"requests": [_request(each, trace_url) for each in monitor.history.latest(limit)]}

    @routes.get("/requests/{id}")
    async def describe_request(id: str) -> Json:  # noqa: A002
        """Show where a request ran and where its time went, by `x-request-id` or reply `id`."""
        if not (record := monitor.history.get(re.sub(r"^[a-z]+[-_]", "", id))):
            raise HTTPException(404, f"no such request among the last {HISTORY_LENGTH}")
        planned = describe_plan(record.plan) if record.plan else {"plan": None, "candidates": []}
        waterfall = [rounded(stage._asdict()) for stage in stages(record)]
        return planned | _request(record, trace_url) | {"stages": waterfall}

    @routes.get("/activity")
    async def describe_activity(seconds: Annotated[int, Query(ge=1, le=ACTIVITY_S)] = 60) -> Json:
        """Get recent traffic, for up to 600 s: one of `samples` per second, and a `summary`."""
        tallies = monitor.activity.before(now_ms(), seconds)
        epoch_s = round(time.time() - now_ms() / 1000)
        samples = [_sample(tally, epoch_s) for tally in tallies]
        # Seconds before the frontend started are left out, or they would lower the rates.
        num_up = sum(tally.second >= monitor.activity.first_second for tally in tallies)
        return {"samples": samples, "summary": _summary(Tally.of(tallies), max(1, num_up))}

    return routes


def _request(record: RequestRecord, trace_url: str | None) -> Json:
    prompt, trace_id = record.prompt, record.trace_id
    ms = {
        **frontend_ms(record),
        "queue": prompt.queue_ms,
        "gather": prompt.gather_ms,
        "transfer": prompt.transfer_ms,
        "compute": prompt.compute_ms,
        "first_token": record.first_token_ms,
        "total": record.total_ms,
    }
    return {
        "id": record.id,
        "model": record.model,
        "version": record.version,
        "received_at": round(record.received_at, 3),
        "outcome": record.outcome,
        "error": record.error,
        "decode_worker": record.decode_worker,
        "prefill_worker": record.prefill_worker,
        "transport": prompt.transport,
        "transferred_bytes": prompt.transferred_bytes,
        "restored_tokens": prompt.restored_tokens,
        "fallback": prompt.fallback,
        "attempts": record.attempts,
        "handovers": [_handover(each) for each in record.handovers],
        "ms": rounded({name: value for name, value in ms.items() if value is not None}),
        "tokens": record.tokens,
        "trace_id": trace_id,
        "trace_url": trace_id and trace_url and trace_url.replace("{trace_id}", trace_id),
    }


def _handover(handover: Handover) -> Json:
    keys = "source", "cause", "at_token", "target", "pause_ms", "recomputed_tokens"
    return rounded({key: getattr(handover, key) for key in keys})


def _sample(tally: Tally, epoch_s: int) -> Json:
    return {
        "time": epoch_s + tally.second,
        "prompt_tokens": tally.prompt_tokens,
        "cached_tokens": tally.cached_tokens,
        "generated_tokens": tally.generated_tokens,
        **_outcomes(tally),
    }


def _summary(total: Tally, seconds: int) -> Json:
    return {
        "seconds": seconds,
        "prompt_tokens_per_s": total.prompt_tokens / seconds,
        "generated_tokens_per_s": total.generated_tokens / seconds,
        "hit_rate": total.cached_tokens / total.prompt_tokens if total.prompt_tokens else None,
        **_outcomes(total),
    }


def _outcomes(tally: Tally) -> Json:
    def describe(each: Durations) -> Json | None:
        if not each.count:
            return None
        return rounded({"mean": each.sum_ms / each.count, "max": each.max_ms})

    latencies = {"ttft_ms": describe(tally.ttft), "itl_ms": describe(tally.itl)}
    counts = {"requests": tally.requests, "errors": tally.errors, "refusals": tally.refusals}
    return counts | latencies
