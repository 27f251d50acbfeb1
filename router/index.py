"""The index of which workers cache which KV blocks. It is a hint, which workers do not rely on."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import compress

from baton.runtime.blocks import BlockHash
from baton.runtime.cards import WorkerId


class KvIndex:
    """A block hash covers its whole prefix, so a flat map does the work of a radix tree."""

    def __init__(self) -> None:
        self._holders: dict[BlockHash, int] = {}  # A bitmask, with one bit for each worker.
        self._bits: dict[WorkerId, int] = {}
        self._slots: list[WorkerId] = []  # The worker at each bit position, or "" if it is free.
        self._hashes_by_worker: dict[WorkerId, set[BlockHash]] = {}

    def update(
        self, worker: WorkerId, stored: Sequence[BlockHash], removed: Iterable[BlockHash]
    ) -> None:
        """A block that is in both `stored` and `removed` ends up removed."""
        if worker not in self._bits:
            slot = self._slots.index("") if "" in self._slots else len(self._slots)
            self._slots[slot : slot + 1], self._bits[worker] = [worker], 1 << slot
            self._hashes_by_worker[worker] = set()
        self._hashes_by_worker[worker].update(stored)
        bit = self._bits[worker]
        for block_hash in stored:
            self._holders[block_hash] = self._holders.get(block_hash, 0) | bit
        self._remove(worker, removed)

    def forget(self, worker: WorkerId) -> None:
        if worker in self._bits:
            self._remove(worker, list(self._hashes_by_worker[worker]))
            self._slots[self._slots.index(worker)] = ""
            del self._bits[worker], self._hashes_by_worker[worker]

    def overlaps(self, hashes: Sequence[BlockHash]) -> dict[WorkerId, int]:
        """Count the leading blocks of a prompt that each worker caches, omitting zero counts.

        Caches evict a prefix from its tail, so a worker that has a block also has those before it.
        A binary search can therefore find each position at which some workers stop matching.
        """
        overlaps: dict[WorkerId, int] = {}
        holders = self._holders
        overlap, remaining = 0, holders.get(hashes[0], 0) if hashes else 0
        while remaining:
            low, high = overlap + 1, len(hashes)
            while low < high:
                middle = (low + high) // 2
                if holders.get(hashes[middle], 0) & remaining == remaining:
                    low = middle + 1
                else:
                    high = middle
            overlap = low
            staying = holders.get(hashes[overlap], 0) & remaining if overlap < len(hashes) else 0
            leaving = map("1".__eq__, reversed(f"{remaining ^ staying:b}"))
            overlaps.update(dict.fromkeys(compress(self._slots, leaving), overlap))
            remaining = staying
        return overlaps

    def _remove(self, worker: WorkerId, hashes: Iterable[BlockHash]) -> None:
        hashes_held, bit = self._hashes_by_worker[worker], self._bits[worker]
        for block_hash in hashes:
            if block_hash in hashes_held:
                hashes_held.remove(block_hash)
                self._holders[block_hash] ^= bit
                if not self._holders[block_hash]:
                    del self._holders[block_hash]


class ApproximateCache:
    """For a worker that sends no KV events: assumes that it holds the prompts last routed to it.

    That misses generated blocks, KV tiers, and requests from other routers.
    """

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._hashes: OrderedDict[BlockHash, None] = OrderedDict()  # In order of eviction.

    def add(self, hashes: Sequence[BlockHash]) -> list[BlockHash]:
        """Record a prompt's blocks, and return those that an LRU pool would evict for them."""
        for block_hash in reversed(hashes):
            self._hashes[block_hash] = None
            self._hashes.move_to_end(block_hash)
        excess = len(self._hashes) - self._num_blocks
        return [self._hashes.popitem(last=False)[0] for _ in range(excess)]
