"""Gives sequences their batch slots and KV blocks, and takes those back when others need them."""

from collections.abc import Callable, Collection
from itertools import chain, islice
from math import inf
from typing import NamedTuple

from baton.engine.cache.manager import CacheHit, CacheManager
from baton.engine.sequence import Sequence, State
from baton.engine.slots.queues import Queues
from baton.engine.slots.suppliers import awaits_supplier, find_supplier

_LOOK_AHEAD = 8  # A new prompt leaves resume points for this many of the queue.

Place = tuple[bool, float]  # In the order of prompts: whether it is over its share, and when due.


class _Needs(NamedTuple):
    """What it takes to admit a waiting sequence. It is valid until the pool next changes."""

    hit: CacheHit
    fetches: bool
    num_pages: int
    pinned: list[int]


class Admitter:
    def __init__(self, queues: Queues, cache: CacheManager, max_num_batched_tokens: int) -> None:
        self.num_preemptions = 0
        self._queues, self._fairness = queues, queues.fairness
        self._cache, self._pool = cache, cache.pool
        self._max_num_batched_tokens = max_num_batched_tokens
        self._over_share: set[Sequence] = set()

    def order_prompts(self) -> None:
        """Fix each prompt's `place` until the next call."""
        self._over_share = self._fairness.over_share(self._queues.prompts())

    @property
    def has_over_share(self) -> bool:
        return bool(self._over_share)

    @property
    def may_share_out(self) -> bool:
        """A quick test of whether `share_out` could move anything."""
        queues = self._queues
        has_takers = bool(queues.waiting or queues.suspended)
        return has_takers and self._fairness.may_pause_any(queues.running)

    def is_over_share(self, sequence: Sequence) -> bool:
        return sequence in self._over_share

    def place(self, sequence: Sequence) -> Place:
        return sequence in self._over_share, sequence.due_ms

    def admit(
        self, budget: int, add_to_step: Callable[[Sequence, int], int], before: Place = (True, inf)
    ) -> int:
        """Admit waiting sequences in order, and return what is left of the token budget.

        A sequence is admitted once all its tokens fit in the pool. One that lacks room blocks the
        queue, or smaller ones would starve it. One that waits for any other reason is skipped.
        """
        queues, fetches_are_full = self._queues, False
        if not (queues.waiting and queues.may_admit):
            return budget
        for sequence in sorted(queues.waiting, key=self._over_share.__contains__):
            is_due = self.place(sequence) < before
            if not (is_due and queues.may_admit and (budget or sequence.fetches_kv)):
                break
            if (fetches_are_full and sequence.fetches_kv) or not (needs := self._needs(sequence)):
                continue
            if needs.fetches and not self._may_reserve(needs.num_pages):
                fetches_are_full = True
                continue
            if not self._pool.can_allocate(needs.num_pages, after_pinning=needs.pinned):
                break
            self._start(sequence, needs)
            if sequence.state is State.RUNNING:
                budget -= add_to_step(sequence, budget)
        return budget

    def take_blocks(self, sequence: Sequence, hit: CacheHit, fetches: bool = False) -> None:
        self._cache.admit(sequence, hit, fetches)
        for later in islice(self._queues.waiting, _LOOK_AHEAD):
            self._cache.expect_fork(sequence, later)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self._queues.changed[sequence] = None

    def resume_suspended(self) -> None:
        queues = self._queues
        while queues.suspended and queues.num_free_slots:
            self._resume(min(queues.suspended, key=self._fairness.rank))

    def grow(self, sequence: Sequence) -> None:
        """Give a running sequence the blocks that it needs. It may end up preempted itself."""
        queues = self._queues
        while sequence.state is State.RUNNING and (missing := self._cache.num_missing(sequence)):
            if self._pool.can_allocate(missing):
                self._cache.allocate(sequence)
                continue
            # Leases are never preempted, because peers are reading their blocks.
            requests = (s for s in reversed(queues.suspended or queues.running) if s.request)
            if victim := max(requests, key=self._fairness.eviction_rank, default=None):
                self._preempt(victim)
            else:
                sequence.error = "other transfers leave no room for the prompt"
                queues.changed[sequence] = None
                queues.move(sequence, State.DONE)

    def share_out(self, in_flight: Collection[Sequence]) -> None:
        """Let sequences that are behind take slots and blocks from those that are ahead."""
        queues = self._queues
        if self.may_share_out:
            gave_way = set[Sequence]()
            while self._make_way(in_flight, gave_way):
                pass
        if not (queues.running or in_flight):  # With no step, nothing would wake the engine.
            self.resume_suspended()
            for sequence in list(queues.running):
                self.grow(sequence)

    def _make_way(self, in_flight: Collection[Sequence], gave_way: set[Sequence]) -> bool:
        """One move in favour of the most deserving sequence. False if there is none to make.

        A sequence that gave way takes nothing back in the same step, so the moves come to an end.
        """
        queues, needs = self._queues, None
        takers = (each for each in chain(queues.suspended, queues.waiting) if each not in gave_way)
        if not (taker := min(takers, key=self._fairness.rank, default=None)):
            return False
        idle = [each for each in queues.running if each not in in_flight]
        if taker.state is State.WAITING:
            needs = self._needs(taker)
            if not (needs and self._could_start(taker, needs, idle)):
                return False
        lacks_room = bool(needs and not self._pool.can_allocate(needs.num_pages, needs.pinned))
        if lacks_room:
            holders = [] if in_flight else [*queues.suspended, *queues.running]
        elif queues.may_admit:
            return False  # It is admitted in its turn.
        elif queues.num_free_slots:  # An eviction has just freed one.
            return self._seat(taker, needs)
        else:
            holders = idle + [each for each in queues.receiving if each not in queues.slotless]
        # Suspended sequences need room to grow into, or they would only be evicted later.
        is_crowded = bool(needs) and (
            len(queues.suspended) >= queues.max_num_seqs
            or not self._pool.can_allocate(self._pool.num_used)
        )
        requests = (each for each in holders if each.request)
        if not (victim := self._fairness.victim(taker, requests, lacks_room, is_crowded)):
            return False
        gave_way.add(victim)
        if lacks_room:
            self._preempt(victim)
            queues.move(taker, State.WAITING)  # To the head, or the victim would be admitted again.
            return True
        queues.suspend(victim)
        return self._seat(taker, needs)

    def _seat(self, taker: Sequence, needs: _Needs | None) -> bool:
        """Give it a slot that is free. False if it was suspended, and has no room to grow yet."""
        if needs:
            self._start(taker, needs)
        elif self._pool.can_allocate(self._cache.num_missing(taker)):
            self._cache.allocate(taker)
            self._resume(taker)
        return taker.state is not State.SUSPENDED

    def _resume(self, sequence: Sequence) -> None:
        self._queues.move(sequence, State.RUNNING)
        sequence.turn_start = len(sequence.tokens)

    def _could_start(self, sequence: Sequence, needs: _Needs, idle: list[Sequence]) -> bool:
        """Whether a slot would be of use to it in this step."""
        if needs.fetches:
            return self._may_reserve(needs.num_pages)
        prompts = (s for s in idle if s.num_uncomputed > 1 and s not in self._over_share)
        num_ahead = sum(s.num_uncomputed for s in prompts if s.due_ms <= sequence.due_ms)
        return num_ahead < self._max_num_batched_tokens

    def _needs(self, sequence: Sequence) -> _Needs | None:
        """None if it has to wait. The whole queue may be checked in every step."""
        cache, usable = self._cache, self._pool.num_blocks - self._pool.num_quarantined
        if (
            awaits_supplier(sequence)
            or cache.spec.pages_for_one(sequence.num_blocks_needed) > usable
        ):
            return None
        hit = cache.find(hashes := sequence.reusable_hashes)
        lacks_blocks = hit.point < len(hashes)
        others = self._queues.running, self._queues.receiving
        if lacks_blocks and find_supplier(sequence, hit.point, *others, cache.rule):
            return None
        fetches = sequence.fetches_kv and lacks_blocks
        return _Needs(hit, fetches, *cache.pages_to_admit(sequence, hit, fetches))

    def _may_reserve(self, num_pages: int) -> bool:
        """Fetches may reserve half of the pool, so that slow senders cannot tie it all up."""
        reserved = self._queues.receiving.values()
        return not reserved or sum(reserved) + num_pages <= self._pool.num_blocks // 2

    def _start(self, sequence: Sequence, needs: _Needs) -> None:
        self._queues.move(sequence, State.RECEIVING if needs.fetches else State.RUNNING)
        self.take_blocks(sequence, needs.hit, needs.fetches)
        sequence.turn_start = len(sequence.tokens)
        if needs.fetches:
            self._queues.receiving[sequence] = needs.num_pages
        elif not sequence.num_uncomputed:
            self._queues.move(sequence, State.DONE)

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self._cache.release(sequence)
        sequence.fetches_kv = False
        self._queues.move(sequence, State.WAITING)
