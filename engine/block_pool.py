"""Who holds which KV block, and which of the rest are worth keeping. No I/O, no threads."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from baton.runtime.blocks import BlockHash, CacheChanges


class BlockPool:
    """A block is used (somebody holds it), cached (named, and held by nobody) or free.

    A named block never changes, so any number of sequences and peers may read it.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._quarantined: set[int] = set()
        self._holders = [0] * num_blocks
        self._names: list[BlockHash | None] = [None] * num_blocks
        self._by_name: dict[BlockHash, int] = {}
        self._free = list(reversed(range(num_blocks)))  # A stack, so that few pages get touched.
        self._cached: OrderedDict[int, None] = OrderedDict()  # Next to be evicted first.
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
        return list(self._by_name)

    def match(self, names: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest prefix that is here. Valid until the next `allocate`."""
        blocks = []
        for name in names:
            if (block := self._by_name.get(name)) is None:
                break
            blocks.append(block)
        return blocks

    def can_allocate(self, count: int, after_pinning: Iterable[int] = ()) -> bool:
        spared = sum(block in self._cached for block in after_pinning)
        return count <= self.num_free + self.num_cached - spared

    def allocate(self, count: int) -> list[int]:
        """Blocks to write, held by the caller. Evicts only when no block is free."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.pin(blocks)
        return blocks

    def pin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        """Give a prefix's blocks in order. Its tail, useless without its head, is evicted first."""
        for block in reversed(blocks):
            if self._holders[block] == 0:
                raise ValueError(f"block {block} was released more often than it was pinned")
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if self._names[block] is None:
                self._free.append(block)
            else:
                self._cached[block] = None

    def quarantine(self, blocks: Sequence[int]) -> None:
        """Hold blocks that a read which was given up may still write, until `lift_quarantine`."""
        self._quarantined.update(blocks)
        self.pin(blocks)

    def lift_quarantine(self, blocks: Sequence[int]) -> None:
        self._quarantined.difference_update(blocks)
        self.release(blocks)

    def publish(self, block: int, name: BlockHash) -> int:
        """Name a full block. Returns the block to hold from now on: its twin, if it has one."""
        if (twin := self._by_name.get(name)) is not None:
            self.pin([twin])
            self.release([block])
            return twin
        self._names[block], self._by_name[name] = name, block
        self._changes.note(name, stored=True)
        return block

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The names stored and removed since the last call. No name is in both."""
        return self._changes.take()

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        name, self._names[block] = self._names[block], None
        assert name is not None
        del self._by_name[name]
        self._changes.note(name, stored=False)
        return block
