"""Finding a worker for a request: of its own version, of another, or one that has yet to come."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.versions import Version
from baton.frontend.dispatch.failover import Failover
from baton.frontend.dispatch.prepare import POLL_S, Rendering
from baton.frontend.telemetry.history import Record
from baton.runtime.errors import Overloaded, Unavailable
from baton.runtime.timing import now_ms

Placed = TypeVar("Placed")

STOPPING = "the frontend is stopping; send the request again"


async def await_worker(
    catalog: Catalog,
    rendering: Rendering[Any],
    record: Record,
    failover: Failover,
    place: Callable[[], Awaitable[Placed | None]],
) -> Placed:
    """`place` tries the version that the request has now, and gives None if no worker can take it.

    Raises:
        Overloaded: `place` raised it, and no other version has room either.
        Unavailable: No worker came within the failover timeout.
    """
    timeout_s, given_up, is_waiting = catalog.failover_timeout_s, set[Version](), False
    deadline_ms = now_ms() + 1000 * timeout_s

    def accepts(other: Version) -> bool:
        return other not in given_up and other.count_responsive() >= failover.workers_needed

    with ExitStack() as waiting:
        while not catalog.is_closed:
            version = rendering.version
            try:
                if placed := await place():
                    return placed
            except Overloaded:
                given_up.add(version)
                if await rendering.switch(version, accepts):
                    continue
                raise
            if not (is_waiting or record.attempts):
                waiting.enter_context(record.awaiting_worker())
                is_waiting = True
            if now_ms() >= deadline_ms:
                given_up.add(version)
            if not await rendering.switch(version, accepts) and version in given_up:
                problem = _describe_absence(version, record)
                raise Unavailable(f"{problem} within {timeout_s:g} s (--failover-timeout)")
            await asyncio.sleep(POLL_S)
    raise Unavailable(STOPPING)


def _describe_absence(version: Version, record: Record) -> str:
    if record.attempts:
        return f"the request's worker was lost, and no other of version {version.id} could take it"
    role = "decode" if version.card.task == "generate" else "embed"
    return f"{record.model} has no {role} worker for this request, and none came"
