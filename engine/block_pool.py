"""Allocation, reference counts and the prefix cache of KV blocks. It does no I/O."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from baton.runtime.blocks import BlockHash, CacheChanges


class BlockPool:
    """A block is used (referenced), cached (unreferenced, but has a hash) or free.

    A block never changes once it has a hash, so any number of sequences and peers may read it.

    A block takes one page. A window block or a state is an entry of several pages, which goes by
    the number of its first page, and is otherwise treated like a block. All counts are of pages.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._quarantined: set[int] = set()
        self._ref_counts = [0] * num_blocks
        self._hashes: list[BlockHash | None] = [None] * num_blocks
        self._by_hash: dict[BlockHash, int] = {}
        self._free = list(reversed(range(num_blocks)))  # A stack, to touch few pages.
        self._released = self._free  # Where `release` puts the pages that it frees.
        self._cached: OrderedDict[int, int] = OrderedDict()  # Their sizes, in order of eviction.
        self._pages: dict[int, tuple[int, ...]] = {}  # Of the entries from `allocate_one`.
        self.num_cached = 0
        self._changes = CacheChanges()

    def __contains__(self, block_hash: BlockHash) -> bool:
        return block_hash in self._by_hash

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free - self.num_cached

    @property
    def num_quarantined(self) -> int:
        return sum(len(self.pages_of(block)) for block in self._quarantined)

    def holds_in_quarantine(self, blocks: Iterable[int]) -> bool:
        return not self._quarantined.isdisjoint(blocks)

    def pages_of(self, block: int) -> tuple[int, ...]:
        return self._pages.get(block) or (block,)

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
        num_pinned = sum(self._cached.get(block, 0) for block in after_pinning)
        return count <= self.num_free + self.num_cached - num_pinned

    def allocate(self, count: int) -> list[int]:
        """Return pinned blocks to write to. A cached block is evicted only if none is free."""
        blocks = [self._take_page() for _ in range(count)]
        self.pin(blocks)
        return blocks

    def allocate_one(self, num_pages: int) -> int:
        """Like `allocate`, for one entry of several pages. In order, they often adjoin."""
        pages = tuple(sorted(self._take_page() for _ in range(num_pages)))
        self._pages[pages[0]] = pages
        self.pin(pages[:1])
        return pages[0]

    def pin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1
            self.num_cached -= self._cached.pop(block, 0)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """Unpin a sequence's blocks, given in order, so that its last blocks are evicted first."""
        for block in reversed(blocks):
            if self._ref_counts[block] == 0:
                raise ValueError(f"block {block} was released more often than it was pinned")
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if self._hashes[block] is None:
                self._released += self._pages.pop(block, (block,))
            else:
                self._cached[block] = size = len(self.pages_of(block))
                self._cached.move_to_end(block, last=not evict_first)
                self.num_cached += size

    @contextmanager
    def withholding(self, pages: list[int]) -> Iterator[None]:
        """Add to `pages` what `release` would free. They count as used until given to `free`."""
        self._released = pages
        try:
            yield
        finally:
            self._released = self._free

    def free(self, withheld_pages: list[int]) -> None:
        self._free += withheld_pages

    def reorder(self, block_hash: BlockHash, evict_first: bool) -> None:
        """Evict an entry first or last. Like `discard`, this ignores one that is in use or gone."""
        if (block := self._by_hash.get(block_hash)) is not None and block in self._cached:
            self._cached.move_to_end(block, last=not evict_first)

    def discard(self, block_hash: BlockHash) -> None:
        if (block := self._by_hash.get(block_hash)) is not None and block in self._cached:
            self._evict(block)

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

    def _take_page(self) -> int:
        if not self._free:
            self._evict(next(iter(self._cached)))
        return self._free.pop()

    def _evict(self, block: int) -> None:
        self.num_cached -= self._cached.pop(block)
        block_hash, self._hashes[block] = self._hashes[block], None
        assert block_hash is not None
        del self._by_hash[block_hash]
        self._changes.note(block_hash, stored=False)
        self._free += self._pages.pop(block, (block,))
