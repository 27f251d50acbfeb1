"""Decides which tokens are computed in each step. It does no I/O and reads no clock.

There are no prefill and decode phases. Each step spends a token budget on sequences that have
uncomputed tokens: first those with at most a block of them, which includes every decoding request,
and then prompts in order of due time. Continuous batching, chunked prefill and recomputation after
a preemption all follow from this rule. `StepBudget` applies it, `Admitter` decides who holds slots
and blocks, and `Lookahead` plans a step before the last has ended.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain, islice

from baton.engine.backend import Sampled, Step
from baton.engine.block_pool import BlockPool
from baton.engine.cache.manager import CacheManager
from baton.engine.cache.spec import PLAIN, CacheSpec
from baton.engine.overlap.lookahead import Lookahead
from baton.engine.sequence import Sequence, State
from baton.engine.slots.admitter import Admitter
from baton.engine.slots.queues import Queues
from baton.engine.slots.step_budget import StepBudget
from baton.engine.step_builder import build_step
from baton.runtime.blocks import BlockHash
from baton.runtime.events.reports import NO_DEMAND
from baton.runtime.reply_lengths import EndedReplies


class Scheduler:
    """Call `schedule` to get a step, run it, and then call `complete` or `fail`.

    Any method may be called while a step runs. For pipeline parallelism, up to `depth` steps may be
    in flight at once. They share no sequence, and must end in the order in which they began.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        depth: int = 1,
        not_finite_error: str = "the logits are not finite",
        spec: CacheSpec = PLAIN,
    ) -> None:
        self.pool, self.cache = pool, CacheManager(pool, spec)
        self._queues = Queues(max_num_seqs)
        self._admitter = Admitter(self._queues, self.cache, max_num_batched_tokens)
        self._budget = StepBudget(self._admitter, max_num_batched_tokens)
        self._lookahead = Lookahead(self._queues, self.cache, self._admitter, self._budget)
        self.fairness = self._queues.fairness
        self.num_steps = 0
        self.num_proposed = self.num_accepted = 0
        self.demand, self.ended = NO_DEMAND, EndedReplies()
        self._not_finite_error = not_finite_error
        self._in_flight: dict[Sequence, int] = {}  # How many tokens each is computing.
        self._proposals: dict[Sequence, list[int]] = {}  # What follows those tokens.
        self._depth, self._step_sizes = depth, deque[int]()  # Sequences in each step in flight.

    @property
    def num_preemptions(self) -> int:
        return self._admitter.num_preemptions

    @property
    def num_waiting(self) -> int:
        return len(self._queues.waiting) + len(self._queues.suspended)

    @property
    def num_receiving(self) -> int:
        return len(self._queues.receiving)

    @property
    def has_free_slot(self) -> bool:
        return self._queues.num_free_slots > 0

    @property
    def num_admitted(self) -> int:
        return len(self._queues.running) + len(self._queues.receiving)

    @property
    def has_rivals_for_slots(self) -> bool:
        return self._admitter.may_share_out

    @property
    def has_step_ahead(self) -> bool:
        return bool(self._lookahead.counts)

    def sequences(self) -> Iterable[Sequence]:
        queues = self._queues
        return chain(queues.running, queues.receiving, queues.suspended, queues.waiting)

    def sequences_in_flight(self) -> Iterable[Sequence]:
        return self._in_flight

    def num_in_step(self, sequence: Sequence) -> int:
        return self._in_flight.get(sequence, 0) + self._lookahead.counts.get(sequence, 0)

    def take_changed(self) -> Iterable[Sequence]:
        """The sequences that were admitted, advanced or ended since the last call."""
        changed, self._queues.changed = self._queues.changed, {}
        return changed

    def promise(self, hashes: list[BlockHash]) -> bool:
        """Whether a running sequence is about to cache this prefix, resume point and all.

        A running sequence waits for no other worker, so a peer that waits for it cannot deadlock.
        """
        point = len(hashes)
        for other in self._queues.running:
            if other.num_full_blocks < point and other.hashes[point - 1 : point] == hashes[-1:]:
                other.forks.add(point)
                return self.cache.find(hashes).point < point
        return False

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. The caller has checked that it fits in the pool at its longest."""
        if sequence.request is None:
            hit = self.cache.find(sequence.hashes)
            if hit.point == len(sequence.hashes):  # A fully cached lease skips the queue.
                self._admitter.take_blocks(sequence, hit)
                sequence.state = State.DONE
                return
        elif not sequence.request.output:
            counts = sequence.num_expected_cached, len(sequence.tokens), sequence.block_size
            self.demand = self.demand.plus(*counts)
        for other in self._queues.running:
            self.cache.expect_fork(other, sequence)
        self._queues.add(sequence)
        if sequence.fetches_kv and self._queues.may_admit:  # It need not wait for the next step.
            self._admitter.order_prompts()
            self._admitter.admit(0, add_to_step=lambda _sequence, _budget: 0)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state, and release its blocks. Calling this twice is harmless."""
        if sequence.is_replying and sequence.state not in (State.DONE, State.PAUSED):
            self.ended.add(sequence.reply, sequence.num_generated)
        self._queues.move(sequence, State.DONE)
        # A step may still be writing its blocks.
        if sequence not in self._in_flight and not self._lookahead.holds(sequence):
            self.cache.release(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Stop computing a sequence, but keep its blocks until it is removed. A fetch goes on."""
        if sequence.state in (State.WAITING, State.RUNNING, State.SUSPENDED):
            self._queues.move(sequence, State.PAUSED)

    def receive(self, sequence: Sequence, num_blocks: int) -> None:
        """Record that the next `num_blocks` of a receiving sequence have arrived."""
        self.cache.receive_blocks(sequence, num_blocks)
        self._queues.changed[sequence] = None

    def receive_resume_point(self, sequence: Sequence, point: int) -> None:
        """Record that a receiving sequence's `CacheManager.resume_targets` have been filled."""
        self.cache.receive_resume_point(sequence, point)
        self._queues.changed[sequence] = None

    def end_fetch(self, sequence: Sequence) -> None:
        """Compute the rest locally."""
        self.cache.end_fetch(sequence)
        self.fairness.charge(sequence)
        goes_on = State.SUSPENDED if sequence in self._queues.slotless else State.RUNNING
        self._queues.move(sequence, goes_on if sequence.num_uncomputed else State.DONE)

    def schedule(self) -> Step | None:
        """Build the next step, or return None if there is nothing to compute now."""
        if planned := self._lookahead.take():
            step, counts = planned
            self._push_step(counts)
            return step
        admitter = self._admitter
        admitter.resume_suspended()
        idle = self._idle()
        if self._in_flight and not self.pool.can_allocate(sum(map(self.cache.num_missing, idle))):
            return None  # Preemption has to wait until no step is in flight.
        for sequence in idle:
            admitter.grow(sequence)
        admitter.share_out(self._in_flight)
        available = {sequence: sequence.num_uncomputed for sequence in self._idle()}
        # Spread the running sequences evenly over the steps of a pipeline.
        counts = self._budget.spend(available, -(-len(self._queues.running) // self._depth))
        if not counts:
            return None
        self._push_step(counts)
        for sequence, num_tokens in counts.items():
            self.cache.begin_step(sequence, num_tokens)
        return build_step(counts, {}, self.cache)

    def schedule_ahead(self) -> Step | None:
        """Plan the forward pass that follows the only step in flight, which has no proposals.

        Once that is complete, `schedule` returns the planned step. If it fails, both do.
        """
        assert (len(self._step_sizes), self._proposals, self.has_step_ahead) == (1, {}, False)
        return self._lookahead.plan(self._in_flight)

    def open_to_proposals(self) -> tuple[list[Sequence], int]:
        """The newest step's decoding requests, and what is left of its token budget."""
        step = self._newest_step()
        replies = [each for each in step if each.is_replying and each.num_uncomputed == 1]
        return replies, self._budget.num_left_for_proposals

    def add_proposals(self, proposals: Mapping[Sequence, list[int]]) -> Step:
        """The newest step, with as many proposals as fit in the pool without a preemption.

        A proposal must not be a stop token, or a request's last allowed token.
        """
        for sequence, tokens in proposals.items():
            room = self.cache.make_room_for_proposals(sequence, len(tokens))
            self._proposals[sequence] = tokens[:room]
        return build_step(self._newest_step(), self._proposals, self.cache)

    def complete(self, sampled: Sampled) -> None:
        """Apply the oldest step's tokens."""
        self.num_steps += 1
        results = iter(sampled)
        with self._lookahead.ending_step():
            for sequence, num_tokens in self._pop_step():
                first_new, num_accepted = sequence.num_full_blocks, 0
                if sequence.request and sequence.num_uncomputed == num_tokens:
                    num_accepted = self._append(sequence, *next(results))
                sequence.num_computed += num_tokens + num_accepted
                self.cache.end_step(sequence, first_new, num_accepted)
                self.fairness.charge(sequence)
                if sequence.state is State.DONE or sequence.finish_reason or sequence.error:
                    self.remove(sequence)
                elif sequence.num_uncomputed == 0:
                    self._queues.move(sequence, State.DONE)

    def fail(self, error: str) -> None:
        """Fail the oldest step's sequences. They keep their blocks, which a peer may be reading."""
        failed = dict(self._pop_step()) | dict.fromkeys(self._lookahead.abandon())
        with self._lookahead.ending_step():
            for sequence in failed:
                self._proposals.pop(sequence, None)
                if sequence.state is State.DONE:
                    self.remove(sequence)
                sequence.error, self._queues.changed[sequence] = error, None
                self._queues.move(sequence, State.DONE)

    def _append(self, sequence: Sequence, *tokens: int | None) -> int:
        """All but the last of the tokens are accepted proposals. Returns how many those are."""
        for token in tokens:
            if token is None:
                processor = sequence.logits_processor
                sequence.error = (processor and processor.error) or self._not_finite_error
            else:
                sequence.append(token)
        if proposals := self._proposals.pop(sequence, None):
            sequence.num_proposed += len(proposals)
            sequence.num_accepted += len(tokens) - 1
            self.num_proposed += len(proposals)
            self.num_accepted += len(tokens) - 1
        return len(tokens) - 1

    def _idle(self) -> list[Sequence]:
        return [sequence for sequence in self._queues.running if sequence not in self._in_flight]

    def _push_step(self, counts: dict[Sequence, int]) -> None:
        self._in_flight |= counts
        self._step_sizes.append(len(counts))

    def _newest_step(self) -> dict[Sequence, int]:
        first = len(self._in_flight) - self._step_sizes[-1]
        return dict(islice(self._in_flight.items(), first, None))

    def _pop_step(self) -> Iterable[tuple[Sequence, int]]:
        entries = iter(self._in_flight.items())
        step, self._in_flight = dict(islice(entries, self._step_sizes.popleft())), dict(entries)
        self._queues.changed.update(dict.fromkeys(step))
        return step.items()
