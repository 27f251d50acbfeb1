"""Approximates the prefix cache of a worker that sends no KV events.

The worker is assumed to hold the prompts that this router sent it most recently, up to the size of
its pool. That misses generated blocks, KV tiers, and requests from other routers.
"""

from collections import OrderedDict
from collections.abc import Sequence

from baton.runtime.blocks import BlockHash


class ApproximateCache:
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
