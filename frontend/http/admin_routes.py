"""`/admin`: the cluster and recent requests, for operators."""

import hmac
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request

from baton.frontend.history import HISTORY_LENGTH, History, Record
from baton.frontend.membership import Member, Membership
from baton.runtime.network import is_loopback

Json = dict[str, Any]


def admin_routes(membership: Membership, history: History, admin_key: str | None) -> APIRouter:
    async def require_operator(request: Request) -> None:
        if admin_key:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {admin_key}".encode()):
                problem = "/admin needs the header Authorization: Bearer <the --admin-key>"
                raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        elif not (request.client and is_loopback(request.client.host)):
            raise HTTPException(403, "off loopback, /admin needs a frontend with --admin-key")

    routes = APIRouter(prefix="/admin", tags=["Admin"], dependencies=[Depends(require_operator)])

    @routes.get("/cluster")
    async def describe_cluster() -> Json:
        """Every worker, with its load as last reported."""
        return {"workers": [_worker(member) for member in membership.members.values()]}

    @routes.get("/requests/{id}")
    async def describe_request(id: str) -> Json:  # noqa: A002
        """Where a request ran and where its time went, by `x-request-id` or the reply's `id`."""
        if record := history.get(id.rpartition("-")[2]):
            return _request(record)
        raise HTTPException(404, f"no such request among the last {HISTORY_LENGTH}")

    return routes


def _worker(member: Member) -> Json:
    card, load = member.card, member.load
    return {
        "id": card.id,
        "role": card.role,
        "model": card.model.names[0],
        "host": card.host,
        "address": card.address,
        "pid": card.pid,
        "state": member.state,
        "problem": member.problem,
        "engine": card.engine,
        "kernels": card.kernels,
        "instruction_set": card.instruction_set,
        "transport": card.transports[0],
        "max_model_len": card.model.max_model_len,
        "pairing": card.model.pairing,
        "running": load.running,
        "waiting": load.waiting,
        "steps": load.steps,
        "preemptions": load.preemptions,
        "blocks": {
            "total": card.num_blocks,
            "free": load.free_blocks,
            "cached": load.cached_blocks,
            "in_use": load.used_blocks,
            "quarantined": load.quarantined_blocks,
        },
    }


def _request(record: Record) -> Json:
    plan, prompt = record.plan, record.prompt
    prefill = plan and plan.prefill
    # The decode worker skips the borrow if the blocks have reached its cache in the meantime.
    if record.first_token_ms is not None and not (prompt.transferred_tokens or prompt.fallback):
        prefill = None
    ms = {
        "tokenize": record.tokenized_ms,
        "route": record.routed_ms and record.routed_ms - record.tokenized_ms,
        "queue": prompt.queue_ms,
        "borrow": prompt.borrow_ms,
        "compute": prompt.compute_ms,
        "first_token": record.first_token_ms,
        "total": record.total_ms,
    }
    return {
        "id": record.id,
        "model": record.model,
        "outcome": record.outcome,
        "error": record.error,
        "decode_worker": plan and plan.decode.worker,
        "prefill_worker": prefill and prefill.worker,
        "transport": prompt.transport,
        "fallback": prompt.fallback,
        "attempts": record.attempts,
        "candidates": [asdict(candidate) for candidate in plan.candidates] if plan else [],
        "ms": {name: round(value, 2) for name, value in ms.items() if value is not None},
        "tokens": record.tokens,
    }
