"""Gives each sequence its part of the pool, and publishes what it computes or receives."""

from array import array
from typing import NamedTuple

from baton.engine.block_pool import BlockPool
from baton.engine.cache.spec import CacheSpec
from baton.engine.cache.states import StateCache
from baton.engine.cache.windows import WindowCache
from baton.engine.sequence import Sequence
from baton.kernels.model import ScheduledChunk
from baton.runtime.blocks import BlockHash, count_shared
from baton.runtime.resume_points import CHECKPOINT_INTERVAL

MIN_BLOCKS_SAVED = 2  # A checkpoint that would save less than this is not worth its memory.


class CacheHit(NamedTuple):
    blocks: list[int]  # The leading blocks that are cached.
    point: int  # How many of those a sequence can skip.
    resume_entries: list[int]  # What else it needs to resume there.


class CacheManager:
    def __init__(self, pool: BlockPool, spec: CacheSpec) -> None:
        self.pool, self.spec, self.rule = pool, spec, spec.rule
        self._windows = WindowCache(pool, spec) if spec.rule.window_blocks else None
        self._states = StateCache(pool, spec) if spec.rule.has_state else None
        self._admitted: set[Sequence] = set()

    def find(self, hashes: list[BlockHash]) -> CacheHit:
        """The hit is valid until the pool next changes."""
        blocks = self.pool.match(hashes)
        if self.rule.needs_only_blocks:
            return CacheHit(blocks, len(blocks), [])
        point = self.rule.last_point(hashes, len(blocks), self.pool.__contains__)
        return CacheHit(blocks, point, self.pool.match(self.rule.names_at(hashes, point)))

    def pages_to_admit(
        self, sequence: Sequence, hit: CacheHit, fetches: bool
    ) -> tuple[int, list[int]]:
        """How many pages `admit` would allocate, and the cached entries that it would pin."""
        reused = _reused_blocks(hit, fetches)
        count = sequence.num_blocks_needed - len(reused)
        if self._windows:
            count += self._windows.pages_to_admit(sequence, hit.point)
        if self._states:
            count += self._states.pages_to_admit(sequence, hit.point, fetches)
        return count, reused + hit.resume_entries

    def admit(self, sequence: Sequence, hit: CacheHit, fetches: bool = False) -> None:
        reused, entries = _reused_blocks(hit, fetches), list(hit.resume_entries)
        self.pool.pin(reused + entries)
        new = self.pool.allocate(sequence.num_blocks_needed - len(reused))
        sequence.blocks = array("i", reused + new)
        sequence.num_computed, sequence.num_filled = hit.point * sequence.block_size, len(reused)
        self._admitted.add(sequence)
        if not self.rule.needs_only_blocks:
            sequence.forks |= _likely_forks(sequence, hit)
        if self._states:
            self._states.admit(sequence, entries.pop() if hit.point else None, fetches)
        if self._windows:
            self._windows.admit(sequence, entries)
            self._windows.allocate(sequence)

    def expect_fork(self, sequence: Sequence, later: Sequence) -> None:
        """Save a resume point where a queued prompt parts from an admitted one."""
        least = sequence.num_full_blocks + MIN_BLOCKS_SAVED
        if self.rule.needs_only_blocks or len(sequence.hashes) < least:
            return
        if (shared := count_shared(sequence.hashes, later.reusable_hashes)) >= least:
            sequence.forks.add(shared)

    def num_missing(self, sequence: Sequence, num_extra: int = 0, num_in_flight: int = 0) -> int:
        """The pages that a running sequence lacks for its next step.

        That step follows `num_in_flight` tokens, and may have `num_extra` past the known ones.
        """
        num_blocks = -(-(len(sequence.tokens) + num_extra) // sequence.block_size)
        windows = self._windows
        in_window = windows.num_missing(sequence, num_blocks, num_in_flight) if windows else 0
        return num_blocks - len(sequence.blocks) + in_window

    def allocate(self, sequence: Sequence, num_extra: int = 0, num_in_flight: int = 0) -> None:
        num_blocks = -(-(len(sequence.tokens) + num_extra) // sequence.block_size)
        sequence.blocks.extend(self.pool.allocate(num_blocks - len(sequence.blocks)))
        if self._windows:
            self._windows.allocate(sequence, num_in_flight)

    def make_room_for_proposals(self, sequence: Sequence, count: int) -> int:
        """Returns how many of them fit without a preemption."""
        if self._states:
            count = min(count, self._states.make_room_to_log(sequence, count))
        if self.pool.can_allocate(self.num_missing(sequence, count)):
            self.allocate(sequence, count)
        return min(count, len(sequence.blocks) * sequence.block_size - len(sequence.tokens))

    def begin_step(self, sequence: Sequence, num_tokens: int, num_in_flight: int = 0) -> None:
        if self._states and num_in_flight:
            self._states.begin_following_step(sequence, num_tokens, num_in_flight)
        elif self._states:
            self._states.begin_step(sequence, num_tokens)

    def locate(self, sequence: Sequence, chunk: ScheduledChunk, num_known: int) -> None:
        """Add a window and a state to a chunk, whose first `num_known` tokens are no proposals."""
        if self._windows:
            count = -(-chunk.positions.stop // sequence.block_size)
            chunk.blocks = chunk.blocks[:count]
            chunk.window_blocks = self._windows.pages(sequence, count)
        if self._states:
            chunk.state = self._states.access(sequence, chunk.start, num_known)

    def end_step(self, sequence: Sequence, first_new: int, num_accepted: int) -> None:
        """The sequence has its new tokens and its new `num_computed`."""
        if first_new < sequence.num_full_blocks:
            self._publish(sequence, range(first_new, sequence.num_full_blocks))
        if len(sequence.blocks) > sequence.num_blocks_needed:  # Proposals were rejected.
            self._drop_blocks_from(sequence, sequence.num_blocks_needed)
        if self._states:
            self._states.end_step(sequence, num_accepted)
        if self._windows:
            self._windows.advance(sequence, first_new)
            # A lease cannot be preempted, so it takes back the room before another sequence does.
            if self.pool.can_allocate(self._windows.num_missing(sequence, len(sequence.blocks))):
                self._windows.allocate(sequence)

    def receive_blocks(self, sequence: Sequence, count: int) -> None:
        self._publish(sequence, range(sequence.num_filled, sequence.num_filled + count))
        sequence.num_filled += count
        if self.rule.needs_only_blocks:
            sequence.num_computed = sequence.num_filled * sequence.block_size

    def resume_targets(self, sequence: Sequence, point: int) -> list[int]:
        """The entries that would receive `ResumeRule.names_at` that point. Some may be lacking."""
        count = len(self.rule.window_before(point, sequence.num_full_blocks))
        window = self._windows.unfilled(sequence)[:count] if self._windows else []
        return window + (self._states.incoming(sequence) if self._states else [])

    def receive_resume_point(self, sequence: Sequence, point: int) -> None:
        old_point, sequence.num_computed = sequence.num_full_blocks, point * sequence.block_size
        sequence.forks.add(point)
        if self._states:
            self._states.accept_incoming(sequence)
        if self._windows:
            self._windows.skip_to(sequence, old_point)
            if self.pool.can_allocate(self._windows.num_missing(sequence, len(sequence.blocks))):
                self._windows.allocate(sequence)

    def end_fetch(self, sequence: Sequence) -> None:
        """Give up what no step may write to: it is published, or a late read may write there."""
        point, is_quarantined = sequence.num_full_blocks, self.pool.holds_in_quarantine
        if sequence.num_filled > point or is_quarantined(sequence.blocks[point:]):
            self._drop_blocks_from(sequence, point)
        if self._windows and is_quarantined(self._windows.unfilled(sequence)):
            self._windows.drop_unfilled(sequence)
        if self._states:
            self._states.drop_incoming(sequence)

    def worth_keeping(self, sequence: Sequence) -> list[BlockHash]:
        """The names of what later prompts may reuse of a sequence, in the order of its prefix."""
        if self.rule.needs_only_blocks:
            return sequence.hashes
        hashes, is_cached, names = sequence.hashes, self.pool.__contains__, []
        last = self.find(hashes).point
        done = 0
        for point in sorted({last, *(each for each in sequence.forks if each < last)}):
            needed = self.rule.names_at(hashes, point)
            if all(map(is_cached, needed)):
                names += hashes[done:point] + needed
                done = point
        return list(dict.fromkeys(names))

    def release(self, sequence: Sequence) -> None:
        """Calling this twice is harmless."""
        if sequence not in self._admitted:
            return
        self._admitted.remove(sequence)
        # Released last, these are evicted last, and from the end of the prefix.
        kept = [] if self.rule.needs_only_blocks else self.pool.match(self.worth_keeping(sequence))
        self.pool.pin(kept)
        for cache in self._windows, self._states:
            self.pool.release(cache.take(sequence) if cache else [])
        self.pool.release(sequence.blocks)
        self.pool.release(kept)
        sequence.blocks, sequence.num_computed = array("i"), 0

    def _publish(self, sequence: Sequence, indices: range) -> None:
        for at in indices:
            sequence.blocks[at] = self.pool.publish(sequence.blocks[at], sequence.hashes[at])

    def _drop_blocks_from(self, sequence: Sequence, index: int) -> None:
        self.pool.release(sequence.blocks[index:])
        del sequence.blocks[index:]


def _reused_blocks(hit: CacheHit, fetches: bool) -> list[int]:
    """A step would write to the blocks past the hit's point, but a fetch can skip them."""
    return hit.blocks if fetches else hit.blocks[: hit.point]


def _likely_forks(sequence: Sequence, hit: CacheHit) -> set[int]:
    """Besides the frontend's: where it resumes, where a handoff starts, and where it has forked."""
    size = sequence.block_size
    end = (len(sequence.tokens) - bool(sequence.request)) // size
    interval = max(CHECKPOINT_INTERVAL // size, 1)
    forks = {hit.point, end, *range(interval, end, interval)}
    if len(hit.blocks) - hit.point >= MIN_BLOCKS_SAVED:
        forks.add(len(hit.blocks))
    return forks
