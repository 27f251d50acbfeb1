"""The blocks of sliding-window layers, of which a sequence holds only the latest."""

from dataclasses import dataclass

from baton.engine.block_pool import BlockPool
from baton.engine.cache.spec import CacheSpec
from baton.engine.sequence import Sequence
from baton.kernels.layout import Pages
from baton.runtime.resume_points import window_hash

_QUESTION_BLOCKS = 16  # Prompts about one document often differ only in this many last blocks.


@dataclass(slots=True)
class _Held:
    first: int  # The index of the block that `entries` start at.
    entries: list[int]  # Those of full blocks are published, and the rest are yet to be filled.
    near_end: range  # The blocks that a prompt would need if only its last few were different.


class WindowCache:
    def __init__(self, pool: BlockPool, spec: CacheSpec) -> None:
        self._pool, self._rule = pool, spec.rule
        self._size, self._num_ahead = spec.pages.window_block, spec.window_blocks_ahead
        self._held: dict[Sequence, _Held] = {}

    def pages_to_admit(self, sequence: Sequence, point: int) -> int:
        return self._size * (min(sequence.num_blocks_needed, self._end_from(point)) - point)

    def admit(self, sequence: Sequence, pinned: list[int]) -> None:
        end = len(sequence.hashes)
        near_end = range(end - _QUESTION_BLOCKS - self._rule.window_blocks, end)
        self._held[sequence] = _Held(sequence.num_full_blocks - len(pinned), pinned, near_end)

    def num_missing(self, sequence: Sequence, num_blocks: int, num_in_flight: int = 0) -> int:
        """The pages that it lacks for a step within its first `num_blocks`."""
        point = (sequence.num_computed + num_in_flight) // sequence.block_size
        held, end = self._held[sequence], self._end_from(point)
        return self._size * max(min(num_blocks, end) - held.first - len(held.entries), 0)

    def allocate(self, sequence: Sequence, num_in_flight: int = 0) -> None:
        count = self.num_missing(sequence, len(sequence.blocks), num_in_flight) // self._size
        self._held[sequence].entries += (self._pool.allocate_one(self._size) for _ in range(count))

    def pages(self, sequence: Sequence, num_blocks: int) -> list[Pages]:
        held = self._held[sequence]
        return [self._pool.pages_of(each) for each in held.entries[: num_blocks - held.first]]

    def unfilled(self, sequence: Sequence) -> list[int]:
        held = self._held[sequence]
        return held.entries[sequence.num_full_blocks - held.first :]

    def drop_unfilled(self, sequence: Sequence, keeping: int = 0) -> None:
        held = self._held[sequence]
        end = sequence.num_full_blocks + keeping - held.first
        self._pool.release(held.entries[end:])
        del held.entries[end:]

    def advance(self, sequence: Sequence, first_new: int) -> None:
        """Publish the blocks from `first_new` on that are full, and slide the window."""
        held, point = self._held[sequence], sequence.num_full_blocks
        for index in range(first_new, point):
            name, at = window_hash(sequence.hashes[index]), index - held.first
            held.entries[at] = self._pool.publish(held.entries[at], name)
        self._drop_before(sequence, point - self._rule.window_blocks)
        self.drop_unfilled(sequence, keeping=sequence.num_blocks_needed - point)

    def skip_to(self, sequence: Sequence, old_point: int) -> None:
        """Its first unfilled entries have received the window before its new point."""
        first_new = self._rule.window_before(sequence.num_full_blocks, old_point).start
        if first_new > old_point:
            self._drop_before(sequence, old_point)
            self._held[sequence].first = first_new
        self.advance(sequence, first_new)

    def take(self, sequence: Sequence) -> list[int]:
        """Forget the sequence, and return the entries to release."""
        return self._held.pop(sequence).entries

    def _end_from(self, point: int) -> int:
        """A prompt holds its most from the start, so that it is not preempted as it slides."""
        return max(point, self._rule.window_blocks) + self._num_ahead

    def _drop_before(self, sequence: Sequence, end: int) -> None:
        """A long prompt must not flush the cache, so what no later one needs is evicted first."""
        held, keeps_any = self._held[sequence], False
        if end <= held.first:
            return
        at_forks = [self._rule.window_before(each) for each in sorted(sequence.forks)]
        for index in range(held.first, end):
            is_wanted = index in held.near_end or any(index in each for each in at_forks)
            self._pool.release([held.entries[index - held.first]], evict_first=not is_wanted)
            keeps_any |= is_wanted
        del held.entries[: end - held.first]
        held.first = end
        for window in reversed(at_forks) if keeps_any else ():  # An earlier fork serves more.
            for index in window if window.stop <= sequence.num_full_blocks else ():
                self._pool.reorder(window_hash(sequence.hashes[index]), evict_first=False)
