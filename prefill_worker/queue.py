"""Requests to compute a prefix. Each holds nothing until the whole prefix fits in the pool."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import Loan
from baton.protos import worker_pb2 as pb
from baton.runtime.errors import BorrowError
from baton.runtime.tasks import in_background


@dataclass(frozen=True, slots=True)
class PrefillQueue:
    engine: BuiltinEngine

    @asynccontextmanager
    async def compute(self, opening: pb.Open) -> AsyncIterator[Loan]:
        """The block is ended with a `BorrowError` if the loan is still queued at its deadline."""
        async with (
            self.engine.lend(list(opening.tokens), opening.cache_salt, compute=True) as loan,
            in_background(_require_admission(loan, opening.queue_timeout_s)),
        ):
            yield loan


async def _require_admission(loan: Loan, timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            await loan.admitted()
    except TimeoutError:
        raise BorrowError(
            f"the prompt was still queued after {timeout_s:g} s (--prefill-queue-timeout)"
        ) from None
