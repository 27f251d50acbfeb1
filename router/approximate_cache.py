"""A guess at the cache of a worker that sends no KV events, from what was routed to it."""

from collections import OrderedDict
from collections.abc import Sequence

from baton.runtime.blocks import BlockHash


class ApproximateCache:
    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._names: OrderedDict[BlockHash, None] = OrderedDict()  # Next to be evicted first.

    def add(self, names: Sequence[BlockHash]) -> list[BlockHash]:
        """Returns those that a pool of this size would evict for them."""
        for name in reversed(names):
            self._names[name] = None
            self._names.move_to_end(name)
        excess = len(self._names) - self._num_blocks
        return [self._names.popitem(last=False)[0] for _ in range(excess)]
