"""Which tokens are computed in each step. No I/O, no threads.

There are no phases. Under a token budget, each sequence's computed tokens catch up with its known
tokens: first those that are nearly there, and then the others in order of their due times.
Continuous batching, chunked prefill and recomputing after a preemption all follow from that.
"""

from bisect import insort
from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from math import inf
from operator import attrgetter

from baton.engine.backend import SamplingInput, Step
from baton.engine.block_pool import BlockPool
from baton.engine.sequence import Sequence, State
from baton.kernels.model import ScheduledChunk
from baton.runtime.blocks import count_shared, is_worth_awaiting
from baton.runtime.events.reports import NO_DEMAND

_DUE = attrgetter("due_ms")
_PRIORITY = attrgetter("priority")
_AT_ONCE_MS = -1e15
_NOT_FINITE = "the logits are not finite; check the weights and --dtype"


class Scheduler:
    """Each `schedule` that gives a step is followed by `complete` or `fail`.

    Every other method may also be called while that step runs. So may `schedule`, for up to `depth`
    steps at once. They share no sequence, and end in the order in which they began.
    """

    def __init__(
        self, pool: BlockPool, max_num_seqs: int, max_num_batched_tokens: int, depth: int = 1
    ) -> None:
        self.pool = pool
        self.num_steps = 0
        self.num_preemptions = 0
        self.demand = NO_DEMAND
        self._max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._waiting: deque[Sequence] = deque()
        self._borrowing: dict[Sequence, int] = {}  # With the blocks reserved for each.
        self._running: list[Sequence] = []  # Oldest first.
        self._in_step: dict[Sequence, int] = {}  # With the tokens being computed for each.
        self._depth, self._step_sizes = depth, deque[int]()  # How `_in_step` falls into steps.
        self._changed: dict[Sequence, None] = {}

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_receiving(self) -> int:
        return len(self._borrowing)

    @property
    def num_admitted(self) -> int:
        return len(self._running) + len(self._borrowing)

    def sequences(self) -> Iterable[Sequence]:
        return chain(self._running, self._borrowing, self._waiting)

    def sequences_in_flight(self) -> Iterable[Sequence]:
        return self._in_step

    def num_in_step(self, sequence: Sequence) -> int:
        return self._in_step.get(sequence, 0)

    def take_changed(self) -> Iterable[Sequence]:
        """The sequences that were admitted, advanced or ended since the last call."""
        changed, self._changed = self._changed, {}
        return changed

    def add(self, sequence: Sequence) -> None:
        """The sequence, at its longest, must fit in the pool."""
        if sequence.request is None:
            cached = self.pool.match(sequence.hashes)
            if len(cached) == len(sequence.hashes):  # A loan of what exists never waits.
                self._take_blocks(sequence, cached)
                sequence.state = State.DONE
                return
        elif not sequence.request.output:
            counts = sequence.num_expected_cached, len(sequence.tokens), sequence.block_size
            self.demand = self.demand.plus(*counts)
        insort(self._waiting, sequence, key=_DUE)
        self._admit(budget=0)  # A borrow need not wait for the current step to end.

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state, and release what it holds. Harmless when repeated."""
        self._stop(sequence)
        if sequence not in self._in_step:  # Otherwise the step is still writing its blocks.
            self._release(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Compute no more of it, but keep its blocks until it is removed. A borrow goes on."""
        if sequence.state in (State.WAITING, State.RUNNING):
            self._stop(sequence)
            sequence.state = State.PAUSED

    def receive(self, sequence: Sequence, num_blocks: int) -> None:
        """A borrowing sequence's next blocks have arrived."""
        self._advance(sequence, num_blocks * sequence.block_size)
        self._changed[sequence] = None

    def end_fetch(self, sequence: Sequence) -> None:
        """Compute the rest here, but not in blocks that a late read may still land in."""
        del self._borrowing[sequence]
        rest = sequence.blocks[sequence.num_full_blocks :]
        if self.pool.holds_in_quarantine(rest):
            self.pool.release(rest)
            del sequence.blocks[sequence.num_full_blocks :]
        sequence.state = State.RUNNING if sequence.num_uncomputed else State.DONE
        if sequence.num_uncomputed:
            self._running.append(sequence)

    def schedule(self) -> Step | None:
        idle = [sequence for sequence in self._running if sequence not in self._in_step]
        if self._in_step and not self.pool.can_allocate(sum(map(_num_missing, idle))):
            return None  # Preempting waits until no step is running.
        for sequence in idle:
            self._make_room(sequence)
        budget, behind, first = self._max_num_batched_tokens, [], len(self._in_step)
        most = first - (-len(self._running) // self._depth)  # So that each stage has its share.
        for sequence in (each for each in idle if each.state is State.RUNNING):
            if sequence.num_uncomputed > sequence.block_size:
                behind.append(sequence)
            elif len(self._in_step) < most:
                budget -= self._enter_step(sequence, budget)
        for sequence in sorted(behind, key=_DUE):
            budget = self._admit(budget, due_before_ms=sequence.due_ms)
            budget -= self._enter_step(sequence, budget)
        self._admit(budget)
        return self._step(first) if len(self._in_step) > first else None

    def complete(self, tokens: Iterable[int | None]) -> None:
        """Take the oldest step's results: for each draw a token, or None if none could be had."""
        self.num_steps += 1
        drawn = iter(tokens)
        for sequence, num_tokens in self._leave_step():
            self._advance(sequence, num_tokens)
            if sequence.request and sequence.num_uncomputed == 0:
                if (token := next(drawn)) is None:
                    sequence.error = (
                        sequence.logits_processor and sequence.logits_processor.error
                    ) or _NOT_FINITE
                else:
                    sequence.append(token)
            if sequence.state is State.DONE or sequence.finish_reason or sequence.error:
                self.remove(sequence)
            elif sequence.num_uncomputed == 0:
                self._stop(sequence)

    def fail(self, error: str) -> None:
        """End the step's sequences. They keep their blocks until removed, for a peer may read."""
        for sequence, _ in self._leave_step():
            if sequence.state is State.DONE:
                self.remove(sequence)
            sequence.error = error
            self._stop(sequence)

    def _make_room(self, sequence: Sequence) -> None:
        """Give a running sequence blocks for all its tokens, unless it is preempted itself."""
        while sequence.state is State.RUNNING:
            if (missing := _num_missing(sequence)) == 0:
                return
            if self.pool.can_allocate(missing):
                sequence.blocks += self.pool.allocate(missing)
            else:
                # Loans are spared, since peers read their blocks.
                newest_first = (other for other in reversed(self._running) if other.request)
                victim = max(newest_first, key=_PRIORITY, default=None)
                if victim is None:
                    sequence.error = "quarantined blocks leave no room for the prompt"
                    self._changed[sequence] = None
                    self._stop(sequence)
                else:
                    self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self._running.remove(sequence)
        self._release(sequence)
        sequence.state, sequence.fetches_kv, sequence.due_ms = State.WAITING, False, _AT_ONCE_MS
        self._waiting.appendleft(sequence)

    def _admit(self, budget: int, due_before_ms: float = inf) -> int:
        """In order, each when all of its known tokens fit. Returns what is left of the budget.

        One that waits for room holds back those behind it, or small ones would starve it.
        One that waits for anything else is passed.
        """
        passed: list[Sequence] = []
        borrows_are_full = False
        while self._waiting and self.num_admitted < self._max_num_seqs:
            sequence = self._waiting[0]
            if sequence.due_ms >= due_before_ms or (budget == 0 and not sequence.fetches_kv):
                break
            passed.append(self._waiting.popleft())
            if (borrows_are_full and sequence.fetches_kv) or self._must_wait(sequence):
                continue
            names = sequence.reusable_hashes
            cached = self.pool.match(names)
            if len(cached) < len(names) and self._find_supplier(sequence, len(cached)):
                continue
            borrows = sequence.fetches_kv and len(cached) < len(names)
            num_new = sequence.num_blocks_needed - len(cached)
            if borrows and not self._may_reserve(num_new):
                borrows_are_full = True
                continue
            if not self.pool.can_allocate(num_new, after_pinning=cached):
                break
            self._take_blocks(passed.pop(), cached)
            if borrows:
                sequence.state, self._borrowing[sequence] = State.RECEIVING, num_new
            elif sequence.num_uncomputed == 0:
                sequence.state = State.DONE
            else:
                sequence.state = State.RUNNING
                self._running.append(sequence)
                budget -= self._enter_step(sequence, budget)
        self._waiting.extendleft(reversed(passed))
        return budget

    def _must_wait(self, sequence: Sequence) -> bool:
        """The reasons that cost nothing to check, since a long queue is checked at every step."""
        if sequence.supplier:
            supplier, num_shared = sequence.supplier
            is_admitted = supplier.state in (State.RUNNING, State.RECEIVING)
            if is_admitted and supplier.num_full_blocks < num_shared:
                return True
            sequence.supplier = None
        return sequence.num_blocks_needed > self.pool.num_blocks - self.pool.num_quarantined

    def _find_supplier(self, sequence: Sequence, index: int) -> bool:
        """Note an admitted sequence that is about to supply this one's block at `index`."""
        # Of borrows, a loan waits only for other loans'. Those are fetches, which never wait, so
        # waits between workers form no cycle.
        borrows = (other for other in self._borrowing if sequence.request or not other.request)
        for other in chain(self._running, borrows):
            if other.hashes[index : index + 1] == sequence.hashes[index : index + 1]:
                shared = count_shared(other.hashes, sequence.reusable_hashes)
                is_remote = other.request and other.state is State.RECEIVING
                if not is_remote or is_worth_awaiting(index, shared, len(other.hashes)):
                    sequence.supplier = other, shared
                    return True
        return False

    def _may_reserve(self, num_blocks: int) -> bool:
        """Slow lenders must not be able to tie up the pool."""
        reserved = sum(self._borrowing.values()) + num_blocks
        return not self._borrowing or reserved <= self.pool.num_blocks // 2

    def _take_blocks(self, sequence: Sequence, cached: list[int]) -> None:
        self.pool.pin(cached)
        sequence.blocks = cached + self.pool.allocate(sequence.num_blocks_needed - len(cached))
        sequence.num_computed = len(cached) * sequence.block_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self._changed[sequence] = None

    def _enter_step(self, sequence: Sequence, budget: int) -> int:
        if num_tokens := min(sequence.num_uncomputed, budget):
            self._in_step[sequence], sequence.has_begun = num_tokens, True
        return num_tokens

    def _step(self, first: int) -> Step:
        chunks, sampling_inputs, prompt_scorers = list[ScheduledChunk](), [], {}
        self._step_sizes.append(len(self._in_step) - first)
        for sequence, num_tokens in islice(self._in_step.items(), first, None):
            start = sequence.num_computed
            request = sequence.request if num_tokens == sequence.num_uncomputed else None
            tokens = sequence.tokens[start : start + num_tokens]
            if (logits_processor := sequence.logits_processor) and logits_processor.scores_prompt:
                prompt_scorers[len(chunks)] = logits_processor
            chunks.append(
                ScheduledChunk(
                    tokens, start, sequence.blocks, bool(request), len(chunks) in prompt_scorers
                )
            )
            if request:
                sampling_inputs.append(
                    SamplingInput(
                        request.sampling, sequence.tokens, len(request.prompt), logits_processor
                    )
                )
        return Step(chunks, sampling_inputs, prompt_scorers)

    def _leave_step(self) -> Iterable[tuple[Sequence, int]]:
        entries = iter(self._in_step.items())
        step, self._in_step = dict(islice(entries, self._step_sizes.popleft())), dict(entries)
        self._changed.update(dict.fromkeys(step))
        return step.items()

    def _advance(self, sequence: Sequence, num_tokens: int) -> None:
        first = sequence.num_full_blocks
        sequence.num_computed += num_tokens
        for at in range(first, sequence.num_full_blocks):
            sequence.blocks[at] = self.pool.publish(sequence.blocks[at], sequence.hashes[at])

    def _stop(self, sequence: Sequence) -> None:
        match sequence.state:
            case State.WAITING:
                self._waiting.remove(sequence)
            case State.RECEIVING:
                del self._borrowing[sequence]
            case State.RUNNING:
                self._running.remove(sequence)
        sequence.state = State.DONE

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed = [], 0


def _num_missing(sequence: Sequence) -> int:
    return sequence.num_blocks_needed - len(sequence.blocks)
