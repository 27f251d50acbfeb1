"""A cache below the pool, with a size cap.

Blocks are copied down when their request ends, and not when they are evicted. So an eviction never
waits for a write, and a restart finds on disk what was still in the pool.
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
from baton.runtime.blocks import BlockHash, CacheChanges
from baton.runtime.events.reports import TierReport
from baton.runtime.timing import now_ms
from baton.worker.chunks import most_blocks_per_chunk, read_timeout_s

_BACKLOG = 256  # Prefixes waiting to be saved. Past it, a slow store misses some.


class Tier:
    def __init__(self, store: BlockStore, cap_bytes: int, engine: BuiltinEngine) -> None:
        layout, self._pool = engine.memory.layout, pool_of(engine.memory)
        self._store, self._cap_bytes, self._engine = store, cap_bytes, engine
        self._block_bytes, self._block_size = layout.block_bytes, layout.block_size
        self._stuck_read: Future[tuple[int, float]] | None = None
        self._token_ms = self._guessed_token_ms = layout.token_bytes / store.guessed_bytes_per_ms
        self._sizes = OrderedDict(store.inventory())  # Next to be evicted first.
        self._used_bytes = sum(self._sizes.values())
        self._changes = CacheChanges()
        self._to_save: asyncio.Queue[Sequence[BlockHash]] = asyncio.Queue(_BACKLOG)
        self._reader, self._writer = (ThreadPoolExecutor(1, store.name) for _ in range(2))

    def __contains__(self, name: BlockHash) -> bool:
        """A store that hangs holds nothing, or each request would lose blocks to quarantine."""
        return name in self._sizes and (self._stuck_read is None or self._stuck_read.done())

    def report(self, whole: bool) -> TierReport:
        changes = (list(self._sizes), []) if whole else self._changes.take()
        return TierReport(self._store.name, self._token_ms, *changes)

    def save_later(self, names: Sequence[BlockHash]) -> None:
        with suppress(asyncio.QueueFull):
            self._to_save.put_nowait(names)

    async def run(self) -> NoReturn:
        chunk = most_blocks_per_chunk(self._block_bytes)
        most = self._cap_bytes // (self._block_bytes + self._store.overhead_bytes)
        try:
            await self._save([])  # The cap may be lower than in the last run.
            while True:
                names = (await self._to_save.get())[:most]
                # From the tail, so that here and in the pool the head is the last to be evicted.
                for start in reversed(range(0, len(names), chunk)):
                    await self._save(names[start : start + chunk])
        finally:
            for thread in self._reader, self._writer:
                thread.shutdown(wait=False, cancel_futures=True)

    async def restore(self, landing: ReceiveBuffer) -> None:
        """Fill as much of the landing as is here, if that is quicker than computing it."""
        names = list(takewhile(self.__contains__, landing.missing_hashes))
        start, num_tokens = landing.num_filled * self._block_size, len(names) * self._block_size
        compute_ms = self._engine.timing().prefill_ms(start, start + num_tokens)
        if self._token_ms * num_tokens >= compute_ms:
            # Only reads correct the estimate, so one bad spell must not rule them out for good.
            self._token_ms += (self._guessed_token_ms - self._token_ms) / 8
            return
        chunk = most_blocks_per_chunk(self._block_bytes)
        while blocks := landing.empty_blocks[: min(chunk, len(names))]:
            read = self._reader.submit(self._read, names, blocks)
            try:
                timeout_s = read_timeout_s(self._block_bytes, len(blocks))
                count, ms = await landing.wait_for_read(read, blocks, timeout_s)
            except TimeoutError:
                if not read.cancel():
                    self._stuck_read = read
                return
            if count:
                self._token_ms += (ms / (count * self._block_size) - self._token_ms) / 4
                landing.accept(count, cached_tokens=len(landing.tokens))
            names = names[count:]
            if count < len(blocks):
                for name in names:  # None can be trusted. They are saved afresh after this request.
                    self._forget(name)
                return

    async def _save(self, names: Sequence[BlockHash]) -> None:
        size = self._block_bytes + self._store.overhead_bytes
        with self._engine.pinned(names) as blocks:
            new = {
                n: block for n, block in zip(names, blocks, strict=False) if n not in self._sizes
            }
            self._use(names)
            evicted = []
            while self._sizes and self._used_bytes + size * len(new) > self._cap_bytes:
                evicted.append(next(iter(self._sizes)))
                self._forget(evicted[-1])
            write = self._writer.submit(self._write, new, evicted, names[::-1])
            for name in await asyncio.wrap_future(write):
                self._sizes[name] = size
                self._used_bytes += size
                self._changes.note(name, stored=True)
        self._use(names)

    def _use(self, names: Sequence[BlockHash]) -> None:
        for name in filter(self._sizes.__contains__, reversed(names)):
            self._sizes.move_to_end(name)

    def _forget(self, name: BlockHash) -> None:
        if name in self._sizes:
            self._used_bytes -= self._sizes.pop(name)
            self._changes.note(name, stored=False)

    def _read(self, names: list[BlockHash], blocks: list[int]) -> tuple[int, float]:
        """On a thread. Returns how many were read before the first that was not, and the time."""
        began_ms, count = now_ms(), 0
        for name, block in zip(names, blocks, strict=False):
            with self._pool.writing(block * self._block_bytes, self._block_bytes) as into:
                is_whole = self._store.read(name, into)
            if not is_whole:
                for lost in names[count:]:
                    self._store.delete(lost)
                break
            count += 1
        return count, now_ms() - began_ms

    def _write(
        self, new: dict[BlockHash, int], evicted: list[BlockHash], used: Sequence[BlockHash]
    ) -> list[BlockHash]:
        """On a thread. Returns those that were written."""
        for name in evicted:
            self._store.delete(name)

        def write(name: BlockHash) -> bool:
            with self._pool.reading(new[name] * self._block_bytes, self._block_bytes) as data:
                return self._store.write(name, data)

        written = list(takewhile(write, new))
        self._store.mark_used(used)
        return written
