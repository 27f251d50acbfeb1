"""Which workers hold which blocks. A hint: a worker's own pool has the last word."""

from collections.abc import Iterable, Sequence
from itertools import compress

from baton.runtime.blocks import BlockHash
from baton.runtime.cards import WorkerId


class KvIndex:
    """A name stands for its whole prefix, so a flat map does the work of a radix tree."""

    def __init__(self) -> None:
        self._holders: dict[BlockHash, int] = {}  # A bit for each worker.
        self._bits: dict[WorkerId, int] = {}
        self._slots: list[WorkerId] = []  # The worker of each bit, or "" where one has left.
        self._held: dict[WorkerId, set[BlockHash]] = {}

    def update(
        self, worker: WorkerId, stored: Sequence[BlockHash], removed: Iterable[BlockHash]
    ) -> None:
        """A name that is both stored and removed ends up removed."""
        if worker not in self._bits:
            slot = self._slots.index("") if "" in self._slots else len(self._slots)
            self._slots[slot : slot + 1], self._bits[worker] = [worker], 1 << slot
            self._held[worker] = set()
        self._held[worker].update(stored)
        bit = self._bits[worker]
        for name in stored:
            self._holders[name] = self._holders.get(name, 0) | bit
        self._remove(worker, removed)

    def forget(self, worker: WorkerId) -> None:
        if worker in self._bits:
            self._remove(worker, list(self._held[worker]))
            self._slots[self._slots.index(worker)] = ""
            del self._bits[worker], self._held[worker]

    def overlaps(self, names: Sequence[BlockHash]) -> dict[WorkerId, int]:
        """How many of a prompt's leading blocks each worker holds. Those with none are left out.

        Caches evict a prefix from its tail, so a worker that holds a block holds those before it,
        and each place where workers drop out can be found by bisection.
        """
        depths: dict[WorkerId, int] = {}
        holders = self._holders
        depth, remaining = 0, holders.get(names[0], 0) if names else 0
        while remaining:
            low, high = depth + 1, len(names)
            while low < high:
                middle = (low + high) // 2
                if holders.get(names[middle], 0) & remaining == remaining:
                    low = middle + 1
                else:
                    high = middle
            depth = low
            staying = holders.get(names[depth], 0) & remaining if depth < len(names) else 0
            leaving = map("1".__eq__, reversed(f"{remaining ^ staying:b}"))
            depths.update(dict.fromkeys(compress(self._slots, leaving), depth))
            remaining = staying
        return depths

    def _remove(self, worker: WorkerId, names: Iterable[BlockHash]) -> None:
        held, bit = self._held[worker], self._bits[worker]
        for name in names:
            if name in held:
                held.remove(name)
                self._holders[name] ^= bit
                if not self._holders[name]:
                    del self._holders[name]
