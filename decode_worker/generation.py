"""One request, from its prefill worker's blocks to its last token."""

import logging
from dataclasses import dataclass
from functools import partial

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import Landing
from baton.runtime.cards import Peer
from baton.runtime.requests import Emit, PromptReport, Request
from baton.worker.borrower import Borrower

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Generator:
    engine: BuiltinEngine
    borrower: Borrower

    async def generate(self, request: Request, prefill: Peer | None, emit: Emit) -> None:
        gather = partial(self._gather, request, prefill) if prefill else None
        await self.engine.generate(request, emit, gather)

    async def _gather(self, request: Request, prefill: Peer, landing: Landing) -> PromptReport:
        receipt = await self.borrower.borrow(prefill, request, landing, compute=True)
        if receipt.failure:
            log.warning(
                "request %s falls back to local prefill; prefill worker %s at %s: %s",
                *(request.id, prefill.id, prefill.address, receipt.failure),
            )
        cached = landing.first_block * landing.block_size
        transferred = landing.num_received * landing.block_size
        # Cached means that no worker computed it, and a lender computes whatever it lacks.
        if transferred:
            cached = min(receipt.lender_cached_tokens, cached + transferred)
        return PromptReport(
            cached_tokens=cached,
            transferred_tokens=transferred,
            transport=receipt.transport if transferred else None,
            fallback=receipt.failure,
        )
