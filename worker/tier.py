"""A KV cache tier below the pool, in host memory or on disk, with a cap on its size.

Blocks are copied to the tier in the background when their request ends, not when the pool evicts
them. So an eviction never waits for a write, and after a restart the disk also has what was still
in the pool. A full tier evicts the least recently used blocks, and a prefix's tail before its head.
Only this worker reads its tiers: peers can fetch only what is in the pool. A window block or a
checkpoint is stored like a block, with its pages end to end.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import NoReturn

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import ReceiveBuffer
from baton.kvtransfer.pool import pool_of, spans_of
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

    def save_later(self, num_pages: Mapping[BlockHash, int]) -> None:
        """Saves as much of the start of a prefix's entries as the tier can hold."""
        totals = accumulate(map(self._stored_bytes, num_pages.values()))
        pairs = zip(num_pages, totals, strict=True)
        with suppress(asyncio.QueueFull):
            self._to_save.put_nowait([name for name, total in pairs if total <= self._cap_bytes])

    async def run(self) -> NoReturn:
        chunk_blocks = max_blocks_per_chunk(self._block_bytes)
        try:
            await self._save([])  # This evicts, in case the cap is lower than in the last run.
            while True:
                hashes = await self._to_save.get()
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
        point = buffer.last_point(buffer.num_filled + len(hashes), self.__contains__)
        if point == buffer.point:
            return
        del hashes[max(point - buffer.num_filled, 0) :]
        targets, size = buffer.resume_targets(point), self._block_size
        num_pages = len(hashes) + sum(map(len, targets.values()))
        compute_ms = self._engine.timing().prefill_ms(buffer.point * size, point * size)
        if self._token_ms * num_pages * size >= compute_ms:
            # Only reads update the estimate. It drifts back to the initial guess, or else one slow
            # period would stop reads for good.
            self._token_ms += (self._guessed_token_ms - self._token_ms) / 8
            return
        chunk_blocks = max_blocks_per_chunk(self._block_bytes)
        while blocks := buffer.empty_blocks[: min(chunk_blocks, len(hashes))]:
            entries = {name: [block] for name, block in zip(hashes, blocks, strict=False)}
            if count := await self._fill(buffer, entries, hashes[len(blocks) :]):
                buffer.accept(count, cached_tokens=len(buffer.tokens))
            if count < len(blocks):
                return
            hashes = hashes[count:]
        if targets and not hashes and await self._fill(buffer, targets, []) == len(targets):
            buffer.accept_resume_point(point, cached_tokens=len(buffer.tokens))

    async def _fill(
        self,
        buffer: ReceiveBuffer,
        entries: Mapping[BlockHash, Sequence[int]],
        later: list[BlockHash],
    ) -> int:
        """Returns how many entries were read.

        From a missing or damaged one on, they and the `later` ones are dropped. They are saved
        again when this request ends.
        """
        read, sizes = self._reader.submit(self._read, entries, later), [*map(len, entries.values())]
        try:
            timeout_s = read_timeout_s(self._block_bytes, sum(sizes))
            firsts = [pages[0] for pages in entries.values()]
            count, ms = await buffer.wait_for_read(read, firsts, timeout_s)
        except TimeoutError:
            if not read.cancel():
                self._stuck_read = read
            return 0
        if count:
            self._token_ms += (ms / (sum(sizes[:count]) * self._block_size) - self._token_ms) / 4
        for block_hash in [*entries, *later][count:] if count < len(entries) else ():
            self._forget(block_hash)
        return count

    async def _save(self, hashes: Sequence[BlockHash]) -> None:
        with self._engine.pinned(hashes) as pinned:
            new = {name: pages for name, pages in pinned.items() if name not in self._sizes}
            sizes = {name: self._stored_bytes(len(pages)) for name, pages in new.items()}
            self._touch(hashes)
            evicted, room = [], self._cap_bytes - sum(sizes.values())
            while self._sizes and self._used_bytes > room:
                evicted.append(next(iter(self._sizes)))
                self._forget(evicted[-1])
            write = self._writer.submit(self._write, new, evicted, hashes[::-1])
            for block_hash in await asyncio.wrap_future(write):
                self._sizes[block_hash] = sizes[block_hash]
                self._used_bytes += sizes[block_hash]
                self._changes.note(block_hash, stored=True)
        self._touch(hashes)

    def _stored_bytes(self, num_pages: int) -> int:
        return num_pages * self._block_bytes + self._store.overhead_bytes

    def _touch(self, hashes: Sequence[BlockHash]) -> None:
        for block_hash in filter(self._sizes.__contains__, reversed(hashes)):
            self._sizes.move_to_end(block_hash)

    def _forget(self, block_hash: BlockHash) -> None:
        if block_hash in self._sizes:
            self._used_bytes -= self._sizes.pop(block_hash)
            self._changes.note(block_hash, stored=False)

    def _read(
        self, entries: Mapping[BlockHash, Sequence[int]], later: list[BlockHash]
    ) -> tuple[int, float]:
        """Runs on a thread. Returns the number of entries read, and the time taken in ms."""
        began_ms, count = now_ms(), 0
        for block_hash, pages in entries.items():
            with self._pool.writing(spans_of(pages, self._block_bytes)) as into:
                is_valid = self._store.read(block_hash, into)
            if not is_valid:
                for lost in [*entries, *later][count:]:
                    self._store.delete(lost)
                break
            count += 1
        return count, now_ms() - began_ms

    def _write(
        self,
        new: Mapping[BlockHash, Sequence[int]],
        evicted: list[BlockHash],
        used: Sequence[BlockHash],
    ) -> list[BlockHash]:
        """Runs on a thread. Returns the hashes of the entries that it wrote."""
        for block_hash in evicted:
            self._store.delete(block_hash)

        def write(block_hash: BlockHash) -> bool:
            with self._pool.reading(spans_of(new[block_hash], self._block_bytes)) as data:
                return self._store.write(block_hash, data)

        written = list(takewhile(write, new))
        self._store.mark_used(used)
        return written
