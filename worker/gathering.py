"""Getting a prompt's blocks without computing them: from this worker's tiers, then from a peer."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from baton.engine.handoff import ReceiveBuffer
from baton.runtime.blocks import BlockHash
from baton.runtime.requests import PromptReport, Route
from baton.worker.borrower import Borrower, Receipt
from baton.worker.tier import Tier

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Gatherer:
    borrower: Borrower
    tiers: Sequence[Tier]

    def may_have(self, name: BlockHash, route: Route) -> bool:
        has_peer = route.prefill or route.prefix_holder
        return bool(has_peer) or any(name in tier for tier in self.tiers)

    async def fill(self, landing: ReceiveBuffer, route: Route) -> PromptReport:
        at_first = landing.num_filled
        for tier in self.tiers:
            await tier.restore(landing)
        restored, receipt = landing.num_filled, Receipt()
        if (lender := route.prefill or route.prefix_holder) and landing.empty_blocks:
            receipt = await self.borrower.borrow(lender, landing, route if route.prefill else None)
            if receipt.failure:
                log.warning(
                    "the request falls back to local prefill; worker %s at %s: %s",
                    *(lender.id, lender.address, receipt.failure),
                )
        transferred = (landing.num_filled - restored) * landing.block_size
        return PromptReport(
            restored_tokens=(restored - at_first) * landing.block_size,
            transferred_tokens=transferred,
            transport=receipt.transport if transferred else None,
            fallback=receipt.failure,
            transferred_bytes=receipt.num_bytes,
            sender_queue_ms=receipt.sender_queue_ms,
            sender_compute_ms=receipt.sender_compute_ms,
            transfer_ms=receipt.transfer_ms,
        )
