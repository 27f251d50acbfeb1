"""Which workers hold which blocks. A hint: a worker's own pool has the last word."""

from collections.abc import Iterable, Sequence
from itertools import count

from baton.runtime.blocks import BlockName
from baton.runtime.cards import WorkerId


class KvIndex:
    """A name stands for its whole prefix, so a flat map does the work of a radix tree."""

    def __init__(self) -> None:
        self._holders: dict[BlockName, int] = {}  # A bit for each worker.
        self._bits: dict[WorkerId, int] = {}
        self._held: dict[WorkerId, set[BlockName]] = {}

    def update(
        self, worker: WorkerId, stored: Sequence[BlockName], removed: Iterable[BlockName]
    ) -> None:
        """A name that is both stored and removed ends up removed."""
        if worker not in self._bits:
            taken = set(self._bits.values())
            self._bits[worker] = next(1 << n for n in count() if 1 << n not in taken)
            self._held[worker] = set()
        self._held[worker].update(stored)
        bit = self._bits[worker]
        for name in stored:
            self._holders[name] = self._holders.get(name, 0) | bit
        self._remove(worker, removed)

    def forget(self, worker: WorkerId) -> None:
        if worker in self._bits:
            self._remove(worker, list(self._held[worker]))
            del self._bits[worker], self._held[worker]

    def overlaps(self, names: Sequence[BlockName]) -> dict[WorkerId, int]:
        """How many of a prompt's leading blocks each worker holds."""
        remaining = sum(self._bits.values())
        depths: dict[int, int] = {}
        for depth, name in enumerate(names):
            missing = remaining & ~self._holders.get(name, 0)
            remaining ^= missing
            while missing:
                lowest = missing & -missing
                depths[lowest] = depth
                missing ^= lowest
            if not remaining:
                break
        return {worker: depths.get(bit, len(names)) for worker, bit in self._bits.items()}

    def _remove(self, worker: WorkerId, names: Iterable[BlockName]) -> None:
        held, bit = self._held[worker], self._bits[worker]
        for name in names:
            if name in held:
                held.remove(name)
                self._holders[name] ^= bit
                if not self._holders[name]:
                    del self._holders[name]
