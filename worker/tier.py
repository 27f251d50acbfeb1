"""A KV cache tier below the pool, in host memory or on disk, with a cap on its size.

Blocks are copied to the tier in the background when their request ends, not when the pool evicts
them. So an eviction never waits for a write, and after a restart the disk also has what was still
in the pool. A full tier evicts the least recently used blocks, and a prefix's tail before its head.
Only this worker reads its tiers: peers can fetch only what is in the pool.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from typing import NoReturn

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import ReceiveBuffer
from baton.kvtransfer.pool import pool_of
from baton.kvtransfer.store import BlockStore
from baton.kvtransfer.transport import max_blocks_per_chunk, read_timeout_s
from baton.runtime.blocks import BlockHash, CacheChanges
from baton.runtime.events.reports import TierReport
from baton.runtime.timing import now_ms

_MAX_BACKLOG = 256  # Prefixes that may wait to be saved. Any more are not saved.


class Tier:
    def __init__(self, store: BlockStore, cap_bytes: int, engine: BuiltinEngine) -> None:
        layout, self._pool = engine.memory.layout, pool_of(engine.memory)
        self._store, self._cap_bytes, self._engine = store, cap_bytes, engine
        self._block_bytes, self._block_size = layout.block_bytes, layout.block_size
        self._stuck_read: Future[tuple[int, float]] | None = None
        self._token_ms = self._guessed_token_ms = layout.token_bytes / store.guessed_bytes_per_ms
        self._sizes = OrderedDict(store.inventory())  # In LRU order, oldest first.
        self._used_bytes = sum(self._sizes.values())
        self._changes = CacheChanges()
        self._to_save: asyncio.Queue[Sequence[BlockHash]] = asyncio.Queue(_MAX_BACKLOG)
        self._reader, self._writer = (ThreadPoolExecutor(1, store.name) for _ in range(2))

    def __contains__(self, block_hash: BlockHash) -> bool:
        """False while a read hangs. Otherwise each request would lose blocks to quarantine."""
        return block_hash in self._sizes and (self._stuck_read is None or self._stuck_read.done())

    def report(self, full: bool) -> TierReport:
        """Lists all of the tier's blocks if `full`, or else the changes since the last call."""
        changes = (list(self._sizes), []) if full else self._changes.take()
        return TierReport(self._store.name, self._token_ms, *changes)

    def save_later(self, hashes: Sequence[BlockHash]) -> None:
        with suppress(asyncio.QueueFull):
            self._to_save.put_nowait(hashes)

    async def run(self) -> NoReturn:
        chunk_blocks = max_blocks_per_chunk(self._block_bytes)
        max_blocks = self._cap_bytes // (self._block_bytes + self._store.overhead_bytes)
        try:
            await self._save([])  # This evicts, in case the cap is lower than in the last run.
            while True:
                hashes = (await self._to_save.get())[:max_blocks]
                # The tail goes first, so that both the tier and the pool evict the head last.
                for start in reversed(range(0, len(hashes), chunk_blocks)):
                    await self._save(hashes[start : start + chunk_blocks])
        finally:
            for thread in self._reader, self._writer:
                thread.shutdown(wait=False, cancel_futures=True)

    async def restore(self, buffer: ReceiveBuffer) -> None:
        """Fills the start of the buffer from this tier, if that is faster than computing it.

        The read speed is measured, starting from the store's own guess: 1 GB/s for a disk.
        """
        hashes = list(takewhile(self.__contains__, buffer.missing_hashes))
        start, num_tokens = buffer.num_filled * self._block_size, len(hashes) * self._block_size
        compute_ms = self._engine.timing().prefill_ms(start, start + num_tokens)
        if self._token_ms * num_tokens >= compute_ms:
            # Only reads update the estimate. It drifts back to the initial guess, or else one slow
            # period would stop reads for good.
            self._token_ms += (self._guessed_token_ms - self._token_ms) / 8
            return
        chunk_blocks = max_blocks_per_chunk(self._block_bytes)
        while blocks := buffer.empty_blocks[: min(chunk_blocks, len(hashes))]:
            read = self._reader.submit(self._read, hashes, blocks)
            try:
                timeout_s = read_timeout_s(self._block_bytes, len(blocks))
                count, ms = await buffer.wait_for_read(read, blocks, timeout_s)
            except TimeoutError:
                if not read.cancel():
                    self._stuck_read = read
                return
            if count:
                self._token_ms += (ms / (count * self._block_size) - self._token_ms) / 4
                buffer.accept(count, cached_tokens=len(buffer.tokens))
            hashes = hashes[count:]
            if count < len(blocks):
                # A block was missing or damaged. The rest are saved again when this request ends.
                for block_hash in hashes:
                    self._forget(block_hash)
                return

    async def _save(self, hashes: Sequence[BlockHash]) -> None:
        size = self._block_bytes + self._store.overhead_bytes
        with self._engine.pinned(hashes) as blocks:
            pinned = zip(hashes, blocks, strict=False)
            new = {each: block for each, block in pinned if each not in self._sizes}
            self._touch(hashes)
            evicted = []
            while self._sizes and self._used_bytes + size * len(new) > self._cap_bytes:
                evicted.append(next(iter(self._sizes)))
                self._forget(evicted[-1])
            write = self._writer.submit(self._write, new, evicted, hashes[::-1])
            for block_hash in await asyncio.wrap_future(write):
                self._sizes[block_hash] = size
                self._used_bytes += size
                self._changes.note(block_hash, stored=True)
        self._touch(hashes)

    def _touch(self, hashes: Sequence[BlockHash]) -> None:
        for block_hash in filter(self._sizes.__contains__, reversed(hashes)):
            self._sizes.move_to_end(block_hash)

    def _forget(self, block_hash: BlockHash) -> None:
        if block_hash in self._sizes:
            self._used_bytes -= self._sizes.pop(block_hash)
            self._changes.note(block_hash, stored=False)

    def _read(self, hashes: list[BlockHash], blocks: list[int]) -> tuple[int, float]:
        """Runs on a thread. Returns the number of blocks read, and the time taken in ms."""
        began_ms, count = now_ms(), 0
        for block_hash, block in zip(hashes, blocks, strict=False):
            with self._pool.writing(block * self._block_bytes, self._block_bytes) as into:
                is_valid = self._store.read(block_hash, into)
            if not is_valid:
                for lost in hashes[count:]:
                    self._store.delete(lost)
                break
            count += 1
        return count, now_ms() - began_ms

    def _write(
        self, new: dict[BlockHash, int], evicted: list[BlockHash], used: Sequence[BlockHash]
    ) -> list[BlockHash]:
        """Runs on a thread. Returns the hashes of the blocks that it wrote."""
        for block_hash in evicted:
            self._store.delete(block_hash)

        def write(block_hash: BlockHash) -> bool:
            with self._pool.reading(new[block_hash] * self._block_bytes, self._block_bytes) as data:
                return self._store.write(block_hash, data)

        written = list(takewhile(write, new))
        self._store.mark_used(used)
        return written
