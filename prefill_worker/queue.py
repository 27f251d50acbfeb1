"""Requests to compute a prefix. Each holds nothing until the whole prefix fits in the pool."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import KvLease
from baton.protos import worker_pb2 as pb
from baton.runtime.errors import KvFetchError
from baton.runtime.rpc import wire
from baton.runtime.tasks import in_background


@dataclass(frozen=True, slots=True)
class PrefillQueue:
    engine: BuiltinEngine

    @asynccontextmanager
    async def compute(self, opening: pb.FetchRequest) -> AsyncIterator[KvLease]:
        """The block is ended with a `KvFetchError` if the loan is still queued at its deadline."""
        # It may fetch from a third worker, but never has one compute: that could form a cycle.
        route = replace(wire.route_from_wire(opening.compute), prefill=None)
        prefix = opening.request_id, list(opening.tokens), opening.cache_salt
        async with (
            self.engine.lease_computed(*prefix, route) as loan,
            in_background(_require_start(loan, opening.queue_timeout_s)),
        ):
            yield loan


async def _require_start(loan: KvLease, timeout_s: float) -> None:
    await asyncio.sleep(timeout_s)
    if loan.is_queued:
        raise KvFetchError(
            f"the prompt was still queued after {timeout_s:g} s (--prefill-queue-timeout)"
        )
