"""Allocation, reference counts and the prefix cache of KV blocks. It does no I/O."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from baton.runtime.blocks import BlockHash, CacheChanges


class BlockPool:
    """A block is used (referenced), cached (unreferenced, but has a hash) or free.

    A block never changes once it has a hash, so any number of sequences and peers may read it.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._quarantined: set[int] = set()
        self._ref_counts = [0] * num_blocks
        self._hashes: list[BlockHash | None] = [None] * num_blocks
        self._by_hash: dict[BlockHash, int] = {}
        self._free = list(reversed(range(num_blocks)))  # A stack, to touch few pages.
        self._cached: OrderedDict[int, None] = OrderedDict()  # In order of eviction.
        self._changes = CacheChanges()

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free - self.num_cached

    @property
    def num_quarantined(self) -> int:
        return len(self._quarantined)

    def holds_in_quarantine(self, blocks: Iterable[int]) -> bool:
        return not self._quarantined.isdisjoint(blocks)

    def hashes(self) -> list[BlockHash]:
        return list(self._by_hash)

    def match(self, hashes: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest cached prefix. Pin them before the next `allocate`."""
        blocks = []
        for block_hash in hashes:
            if (block := self._by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def can_allocate(self, count: int, after_pinning: Iterable[int] = ()) -> bool:
        num_pinned = sum(block in self._cached for block in after_pinning)
        return count <= self.num_free + self.num_cached - num_pinned

    def allocate(self, count: int) -> list[int]:
        """Return pinned blocks to write to. A cached block is evicted only if none is free."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.pin(blocks)
        return blocks

    def pin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        """Unpin a sequence's blocks, given in order, so that its last blocks are evicted first."""
        for block in reversed(blocks):
            if self._ref_counts[block] == 0:
                raise ValueError(f"block {block} was released more often than it was pinned")
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if self._hashes[block] is None:
                self._free.append(block)
            else:
                self._cached[block] = None

    def quarantine(self, blocks: Sequence[int]) -> None:
        """Pin blocks that an abandoned transfer may still write to, until `lift_quarantine`."""
        self._quarantined.update(blocks)
        self.pin(blocks)

    def lift_quarantine(self, blocks: Sequence[int]) -> None:
        self._quarantined.difference_update(blocks)
        self.release(blocks)

    def publish(self, block: int, block_hash: BlockHash) -> int:
        """Add a full block to the prefix cache, and return the block to use from now on.

        If another block already has this hash, that one is pinned and `block` is released.
        """
        if (existing := self._by_hash.get(block_hash)) is not None:
            self.pin([existing])
            self.release([block])
            return existing
        self._hashes[block], self._by_hash[block_hash] = block_hash, block
        self._changes.note(block_hash, stored=True)
        return block

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The hashes stored and the hashes removed since the last call. None is in both lists."""
        return self._changes.take()

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        block_hash, self._hashes[block] = self._hashes[block], None
        assert block_hash is not None
        del self._by_hash[block_hash]
        self._changes.note(block_hash, stored=False)
        return block
