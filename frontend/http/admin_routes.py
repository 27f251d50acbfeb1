"""`/admin`: the cluster and recent requests, for operators."""

import hmac
from dataclasses import asdict

from fastapi import APIRouter, Depends, HTTPException, Request

from baton.frontend.catalog import Catalog
from baton.frontend.dispatch import Dispatcher
from baton.frontend.history import HISTORY_LENGTH, Record
from baton.frontend.http.router_routes import Json, describe_plan, router_routes
from baton.frontend.membership import Member, Membership
from baton.runtime.network import is_loopback
from baton.runtime.timing import Profile

_UNPLANNED: Json = {"decode_worker": None, "prefill_worker": None, "plan": None, "candidates": []}


def admin_routes(
    catalog: Catalog, membership: Membership, dispatcher: Dispatcher, admin_key: str | None
) -> APIRouter:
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
        if record := dispatcher.history.get(id.rpartition("-")[2]):
            return _request(record)
        raise HTTPException(404, f"no such request among the last {HISTORY_LENGTH}")

    @routes.get("/workers/{id}/profile")
    async def get_profile(id: str) -> Profile:  # noqa: A002
        """A worker's timing as it has measured it, for `baton replay --profile`."""
        member = membership.members.get(id)
        if not (member and member.timing):
            raise HTTPException(404, "no such worker has reported; see /admin/cluster")
        card = member.card
        description = f"{card.model.names[0]} on {card.kernels} kernels (measured by {card.id})"
        return Profile(1, description, member.timing)

    routes.include_router(router_routes(catalog, dispatcher))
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
        "timing": member.timing and asdict(member.timing),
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
    planned = describe_plan(plan) if plan else _UNPLANNED
    # The decode worker skips the borrow if the blocks have reached its cache in the meantime.
    if record.first_token_ms is not None and not (prompt.transferred_tokens or prompt.fallback):
        planned = planned | {"prefill_worker": None}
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
        **planned,
        "transport": prompt.transport,
        "restored_tokens": prompt.restored_tokens,
        "fallback": prompt.fallback,
        "attempts": record.attempts,
        "ms": {name: round(value, 2) for name, value in ms.items() if value is not None},
        "tokens": record.tokens,
    }
