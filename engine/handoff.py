"""The engine's side of KV transfer: a `KvLease` sends blocks, a `ReceiveBuffer` receives them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from baton.engine.cache.manager import CacheManager
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.kernels.layout import Pages
from baton.runtime.blocks import BlockHash
from baton.runtime.errors import EngineError
from baton.runtime.requests import PromptReport, Route
from baton.runtime.timing import now_ms

Result = TypeVar("Result")


@dataclass(slots=True)
class SequenceHandle:
    """Lets the coroutine that owns a sequence wait for the scheduler to advance it."""

    sequence: Sequence
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    arrived_ms: float = field(default_factory=now_ms)
    admitted_ms: float = 0.0  # This and the next are 0 until the event has happened.
    prefilled_ms: float = 0.0

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.sequence.error is not None:
                raise EngineError(self.sequence.error)
            self.changed.clear()
            await self.changed.wait()

    async def admitted(self) -> None:
        await self.until(lambda: self.sequence.num_cached is not None)
        self.admitted_ms = self.admitted_ms or now_ms()

    async def prefilled(self) -> None:
        """Wait for a request's first token, or for a lease's last block."""
        sequence = self.sequence
        if sequence.request:
            await self.longer_than(sequence.request.num_known)
        else:
            await self.until(lambda: sequence.num_uncomputed == 0)
        self.prefilled_ms = now_ms()

    async def longer_than(self, num_tokens: int) -> None:
        await self.until(lambda: len(self.sequence.tokens) > num_tokens)


class KvLease:
    """A prefix that a peer is reading. Its blocks stay pinned until the lease ends."""

    def __init__(self, handle: SequenceHandle, cache: CacheManager) -> None:
        self._handle, self._sequence, self._cache = handle, handle.sequence, cache

    @property
    def point(self) -> int:
        """The prefix's length in blocks."""
        return len(self._sequence.hashes)

    @property
    def num_cached_tokens(self) -> int:
        return self._sequence.num_cached or 0

    @property
    def queue_ms(self) -> float:
        return (self._handle.admitted_ms or now_ms()) - self._handle.arrived_ms

    @property
    def compute_ms(self) -> float:
        """The time since admission so far, including reads from tiers and from other workers."""
        handle = self._handle
        return handle.admitted_ms and (handle.prefilled_ms or now_ms()) - handle.admitted_ms

    @property
    def is_queued(self) -> bool:
        return not self._sequence.has_begun and self._sequence.state is not State.DONE

    async def blocks_from(self, index: int) -> list[int]:
        """Wait for block `index`, and return all finished blocks from there. Empty at the end."""
        sequence = self._sequence
        if index < len(sequence.hashes):
            await self._handle.admitted()
            await self._handle.until(lambda: sequence.num_full_blocks > index)
        return sequence.blocks[index : sequence.num_full_blocks].tolist()

    async def resume_pages(self, held: int) -> list[int]:
        """Wait for the prefix's end, and return the pages of `ResumeRule.names_at` there."""
        sequence, pool = self._sequence, self._cache.pool
        if names := self._cache.rule.names_at(sequence.hashes, self.point, held):
            await self._handle.admitted()
            await self._handle.until(lambda: sequence.num_uncomputed == 0)
        return [page for entry in pool.match(names) for page in pool.pages_of(entry)]


class ReceiveBuffer:
    """The pages reserved for the part of a prompt that a peer or a tier will supply.

    A source fills blocks, and then, if the model needs one, a resume point within those blocks.
    """

    def __init__(self, sequence: Sequence, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        assert sequence.state is State.RECEIVING
        self.request_id, self.cache_salt = sequence.id, sequence.cache_salt
        self.block_size = sequence.block_size
        self._sequence, self._scheduler, self._wake = sequence, scheduler, wake
        self._end_block = len(sequence.reusable_hashes)

    @property
    def tokens(self) -> list[int]:
        return self._sequence.tokens[: self._end_block * self.block_size]

    @property
    def num_filled(self) -> int:
        """How many blocks, from the start of the prompt, already hold their KV."""
        return self._sequence.num_filled

    @property
    def point(self) -> int:
        """How many blocks the engine would skip if the fetch ended now."""
        return self._sequence.num_full_blocks

    @property
    def num_expected(self) -> int:
        """The tokens that the router expects the engine to skip."""
        return self._sequence.num_expected

    @property
    def is_open(self) -> bool:
        """Whether anything is missing, there is room for it, and no read has been abandoned."""
        cache, sequence, end = self._scheduler.cache, self._sequence, self._end_block
        others = cache.resume_targets(sequence, end)
        has_room = len(others) == len(cache.rule.names_at(sequence.hashes, end, self.point))
        targets = [*sequence.blocks[self.num_filled : end], *others]
        return self.point < end and has_room and not cache.pool.holds_in_quarantine(targets)

    @property
    def missing_hashes(self) -> list[BlockHash]:
        return self._sequence.hashes[self.num_filled : self._end_block]

    @property
    def empty_blocks(self) -> list[int]:
        """The blocks still to be filled. There are none unless the buffer `is_open`."""
        blocks = self._sequence.blocks[self.num_filled : self._end_block]
        return blocks.tolist() if self.is_open else []

    def last_point(self, num_blocks: int, is_cached: Callable[[BlockHash], bool]) -> int:
        """How far within `num_blocks` a source with these names could take the prompt."""
        rule, hashes = self._scheduler.cache.rule, self._sequence.hashes
        return rule.last_point(hashes, num_blocks, is_cached, self.point)

    def resume_targets(self, point: int) -> dict[BlockHash, Pages]:
        """Where to write `ResumeRule.names_at` the point. Empty if that cannot be received."""
        cache = self._scheduler.cache
        if not (self.is_open and self.point < point <= self._end_block):
            return {}
        names = cache.rule.names_at(self._sequence.hashes, point, self.point)
        targets = map(cache.pool.pages_of, cache.resume_targets(self._sequence, point))
        return dict(zip(names, targets, strict=True))

    def accept(self, num_blocks: int, cached_tokens: int) -> None:
        """Mark the first `num_blocks` empty blocks as filled, and add them to the prefix cache.

        `cached_tokens` is how much of the prompt the source had cached, and so did not compute.
        """
        self._scheduler.receive(self._sequence, num_blocks)
        self._count_cached(cached_tokens if self.point == self.num_filled else None)

    def accept_resume_point(self, point: int, cached_tokens: int) -> None:
        """Mark its `resume_targets` as filled. The blocks before it must be filled already."""
        self._scheduler.receive_resume_point(self._sequence, point)
        self._count_cached(cached_tokens)

    async def wait_for_read(
        self, read: Future[Result] | asyncio.Future[Result], blocks: list[int], timeout_s: float
    ) -> Result:
        """Wait for a read into the pool's entries `blocks`, or raise `TimeoutError`.

        A read cannot be stopped, so after a timeout its blocks stay in quarantine until it ends.
        """
        pool, ended = self._scheduler.pool, asyncio.wrap_future(read)

        def lift_quarantine(_: object) -> None:
            pool.lift_quarantine(blocks)
            self._wake()

        # Retrieve the error, or asyncio logs it when nobody is waiting any more.
        ended.add_done_callback(lambda _: ended.cancelled() or ended.exception())
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.shield(ended)
        finally:
            if not ended.done():
                pool.quarantine(blocks)
                ended.add_done_callback(lift_quarantine)

    def close(self) -> None:
        """End the fetch. The engine computes whatever is still missing."""
        self._scheduler.end_fetch(self._sequence)
        self._wake()

    def _count_cached(self, cached_tokens: int | None) -> None:
        if cached_tokens is not None:
            self._sequence.num_cached = min(cached_tokens, self._sequence.num_computed)
        self._wake()


class KvConnector(Protocol):
    """A source of a prompt's KV other than computing it: a tier, or another worker."""

    def may_have(self, block_hash: BlockHash, route: Route) -> bool:
        """Whether a fetch that starts at this block is worth trying. It must not block."""

    async def fill(self, buffer: ReceiveBuffer, route: Route) -> PromptReport:
        """Fill as much of the buffer as possible. The engine computes the rest."""
