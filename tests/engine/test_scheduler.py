from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.engine.pool import BlockPool
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.runtime.blocks import block_names
from support.engines import request

BLOCK = 4
ROOT = b"root"


def sequence(tokens, max_tokens=3, borrows=False):
    tokens = list(tokens)
    names = block_names(ROOT, tokens, BLOCK)
    return Sequence(tokens, BLOCK, ROOT, names, request(list(tokens), max_tokens), borrows)


def loan(tokens):
    return Sequence(list(tokens), BLOCK, ROOT, block_names(ROOT, list(tokens), BLOCK))


def scheduler_of(*sequences, blocks=16, seqs=8, budget=64):
    scheduler = Scheduler(BlockPool(blocks), seqs, budget)
    for added in sequences:
        scheduler.add(added)
    return scheduler


def step(scheduler):
    """Run one step, and give the (start, length) of each span."""
    scheduled = scheduler.schedule()
    scheduler.complete([0] * len(scheduled.draws))
    return [(span.start, len(span.tokens)) for span in scheduled.spans]


def test_a_long_prompt_is_cut_into_chunks_behind_running_requests():
    scheduler = scheduler_of(sequence([1, 2], max_tokens=9), sequence(range(10, 30)), budget=8)
    assert [step(scheduler) for _ in range(4)] == [
        [(0, 2), (0, 6)],
        [(2, 1), (6, 7)],
        [(3, 1), (13, 7)],
        [(4, 1), (20, 1)],
    ]


def test_prompts_go_by_due_time_even_past_one_that_has_begun_but_never_past_a_reply():
    reply, long, short, late = (
        sequence([1], 9),
        *(sequence(range(n, n + k), 1) for n, k in [(10, 20), (40, 10), (60, 5)]),
    )
    reply.due_ms, long.due_ms, short.due_ms, late.due_ms = 900, 100, 50, 101
    scheduler = scheduler_of(reply, budget=8)
    step(scheduler)
    scheduler.add(long)
    assert step(scheduler) == [(1, 1), (0, 7)]
    for added in late, short:
        scheduler.add(added)
    assert [step(scheduler) for _ in range(4)] == [
        [(2, 1), (0, 7)],
        [(3, 1), (7, 3), (7, 4)],
        [(4, 1), (11, 7)],
        [(5, 1), (18, 2), (0, 5)],
    ]


def test_loans_of_one_prefix_wait_for_the_one_that_is_fetching_it():
    first, second = loan(range(8)), loan(range(8))
    first.borrows = True
    scheduler = scheduler_of(first, second)
    assert scheduler.schedule() is None
    scheduler.receive(first, 2)
    scheduler.end_borrow(first)
    assert scheduler.schedule() is None
    assert (first.state, second.state, second.num_cached) == (State.DONE, State.DONE, 8)


def test_no_more_than_max_num_seqs_run_at_once():
    scheduler = scheduler_of(*(sequence([n], max_tokens=1) for n in range(5)), seqs=2)
    assert [len(step(scheduler)) for _ in range(3)] == [2, 2, 1]


def test_a_prompt_that_is_all_cached_still_computes_its_last_block():
    scheduler = scheduler_of(sequence(range(8), max_tokens=1))
    step(scheduler)
    scheduler.add(sequence(range(8)))
    assert step(scheduler) == [(4, 4)]


def test_generated_blocks_are_reused_by_the_next_turn():
    first = sequence([1, 2, 3], max_tokens=6)
    scheduler = scheduler_of(first)
    while not first.finish_reason:
        step(scheduler)
    scheduler.add(sequence([*first.tokens, 7]))
    assert step(scheduler) == [(8, 2)]


def test_a_request_waits_for_a_prefix_that_is_being_computed_and_others_pass_it():
    twins = sequence([*range(8), 50]), sequence([*range(8), 60])
    scheduler = scheduler_of(*twins, sequence([70]))
    assert step(scheduler) == [(0, 9), (0, 1)]
    assert step(scheduler) == [(9, 1), (1, 1), (8, 1)]
    assert twins[1].num_cached == 8


def test_the_youngest_request_is_preempted_and_then_goes_first():
    old, young, late = sequence(range(4), 5), sequence(range(10, 18), 2), sequence([20], 1)
    scheduler = scheduler_of(old, young, late, blocks=3)
    step(scheduler)
    step(scheduler)
    assert (young.state, young.blocks, scheduler.num_preemptions) == (State.WAITING, [], 1)
    while not young.finish_reason:
        assert late.state is State.WAITING
        step(scheduler)


def test_blocks_that_a_step_is_writing_outlive_a_cancel():
    cancelled = sequence(range(6))
    scheduler = scheduler_of(cancelled)
    scheduler.schedule()
    scheduler.remove(cancelled)
    assert scheduler.pool.num_used == 2
    scheduler.complete([0])
    assert scheduler.pool.num_used == 0
    assert scheduler.schedule() is None


def test_a_queued_loan_holds_nothing_until_its_whole_prefix_fits():
    first, second = loan(range(12)), loan([*range(4), *range(20, 28)])
    scheduler = scheduler_of(first, second, blocks=4)
    step(scheduler)
    assert scheduler.schedule() is None
    assert (len(first.blocks), second.blocks) == (3, [])
    scheduler.remove(first)
    assert step(scheduler) == [(4, 8)]


def test_a_loan_of_what_exists_passes_the_queue():
    scheduler = scheduler_of(sequence(range(9), 9), sequence([30]), seqs=1)
    step(scheduler)
    scheduler.add(fetch := loan(range(8)))
    assert (fetch.state, fetch.num_full_blocks) == (State.DONE, 2)


def test_borrows_take_at_most_half_the_pool_unless_there_is_only_one():
    large, small, third = (
        sequence(range(n, n + k), borrows=True) for n, k in [(0, 21), (30, 7), (50, 7)]
    )
    scheduler = scheduler_of(large, small, third, sequence(range(70, 77), borrows=True), blocks=8)
    assert (large.state, small.state) == (State.BORROWING, State.WAITING)
    scheduler.remove(large)
    scheduler.schedule()
    assert (small.state, third.state, scheduler.num_waiting) == (State.BORROWING,) * 2 + (1,)


def test_local_work_passes_a_borrow_that_waits_for_other_borrows():
    borrows = (sequence(range(n, n + 17), borrows=True) for n in (0, 20))
    assert step(scheduler_of(*borrows, sequence([50]), blocks=16)) == [(0, 1)]


def test_a_request_that_quarantine_leaves_no_room_for_holds_up_nobody():
    scheduler = scheduler_of(blocks=8)
    stalled = scheduler.pool.allocate(4)
    scheduler.pool.quarantine(stalled)
    scheduler.pool.release(stalled)
    for added in sequence(range(20)), sequence([50], max_tokens=1):
        scheduler.add(added)
    assert step(scheduler) == [(0, 1)]
    scheduler.pool.lift_quarantine(stalled)
    assert step(scheduler) == [(0, 20)]


def test_requests_waiting_for_one_prefix_are_not_matched_again_at_each_arrival(monkeypatch):
    scheduler, matches = scheduler_of(), []
    match = scheduler.pool.match
    monkeypatch.setattr(scheduler.pool, "match", lambda names: matches.append(1) or match(names))
    for _ in range(50):
        scheduler.add(sequence(range(21), borrows=True))
    assert len(matches) == 50


def test_a_draw_that_fails_ends_its_own_request_only():
    broken, healthy = sequence([1]), sequence([2])
    scheduler = scheduler_of(broken, healthy)
    scheduler.schedule()
    scheduler.complete([None, 7])
    assert ("not finite" in broken.error, healthy.tokens) == (True, [2, 7])
    assert step(scheduler) == [(1, 1)]


def test_a_short_prompt_does_not_wait_for_one_block_of_a_long_borrow():
    scheduler = scheduler_of(sequence(range(41), borrows=True), sequence([*range(4), 99]))
    assert step(scheduler) == [(0, 5)]


def test_a_loan_does_not_wait_for_a_borrow_of_the_same_prefix():
    scheduler = scheduler_of(sequence(range(9), borrows=True), loan(range(8)))
    assert step(scheduler) == [(0, 8)]


def next_token(tokens):
    return sum(position * token for position, token in enumerate(tokens, 1)) % 3


class Traffic(RuleBasedStateMachine):
    """Requests, loans, borrows, cancels and failures in any order, on a pool that is too small.

    Each slot remembers the prefix that was computed into it, so every read can be checked.
    """

    dues = st.integers(0, 2)
    prompts = st.builds(
        lambda shared, own: [1] * shared + own,
        st.sampled_from([0, 4, 9]),
        st.lists(st.integers(0, 2), min_size=1, max_size=10),
    )

    def __init__(self):
        super().__init__()
        self.scheduler = scheduler_of(blocks=7, seqs=4, budget=6)
        self.live, self.slots, self.reported, self.step = [], {}, set(), None

    def add(self, added):
        self.live.append(added)
        self.scheduler.add(added)

    def write(self, blocks, tokens, positions):
        for at in positions:
            self.slots[blocks[at // BLOCK], at % BLOCK] = tokens[: at + 1]

    def read(self, blocks, length):
        prefixes = [self.slots[blocks[at // BLOCK], at % BLOCK] for at in range(length)]
        tokens = prefixes[-1] if prefixes else []
        assert prefixes == [tokens[: at + 1] for at in range(length)]
        return tokens

    @rule(tokens=prompts, max_tokens=st.integers(1, 9), borrows=st.booleans(), due_ms=dues)
    def request(self, tokens, max_tokens, borrows, due_ms):
        self.add(replace(sequence(tokens, max_tokens), borrows=borrows, due_ms=due_ms))

    @rule(tokens=prompts, borrows=st.booleans(), due_ms=dues)
    def lend(self, tokens, borrows, due_ms):
        whole = tokens[: len(tokens) // BLOCK * BLOCK]
        self.add(replace(loan(whole), borrows=borrows, due_ms=due_ms))

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        cancelled = self.live.pop(data.draw(st.integers(0, len(self.live) - 1)))
        self.scheduler.remove(cancelled)
        self.scheduler.remove(cancelled)

    @rule(num_blocks=st.integers(0, 3), ends=st.booleans())
    def deliver(self, num_blocks, ends):
        for borrower in [s for s in self.live if s.state is State.BORROWING][:1]:
            count = min(num_blocks, len(borrower.reusable_names) - borrower.num_full_blocks)
            start = borrower.num_computed
            self.write(borrower.blocks, borrower.tokens, range(start, start + count * BLOCK))
            self.scheduler.receive(borrower, count)
            if ends:
                self.scheduler.end_borrow(borrower)

    @rule(times=st.integers(1, 8))
    def turn(self, times):
        """Begin a step or end one, so that other rules also fall in the middle of steps."""
        for _ in range(times):
            if self.step is None:
                self.step = self.scheduler.schedule()
                continue
            assert sum(len(span.tokens) for span in self.step.spans) <= 6
            drawn = []
            for span in self.step.spans:
                tokens = self.read(span.blocks, span.start) + list(span.tokens)
                self.write(span.blocks, tokens, range(span.start, len(tokens)))
                drawn += [next_token(tokens)] * span.wants_logits
            self.scheduler.complete(drawn)
            self.step = None

    @precondition(lambda self: self.step)
    @rule()
    def fail(self):
        self.scheduler.fail("broken")
        self.step = None

    @invariant()
    def held_blocks_hold_their_sequences_tokens(self):
        for live in self.live:
            assert self.read(live.blocks, live.num_computed) == live.tokens[: live.num_computed]
            first = len(live.request.prompt) if live.request else len(live.tokens)
            for at in range(first, len(live.tokens)):
                assert live.tokens[at] == next_token(live.tokens[:at])

    @invariant()
    def reports_add_up_to_the_cache(self):
        stored, removed = self.scheduler.pool.take_changes()
        self.reported = self.reported - set(removed) | set(stored)
        assert self.reported == set(self.scheduler.pool.names())

    def teardown(self):
        """Once peers let go, everything finishes and nothing is held."""
        for _ in range(40 * len(self.live) + 1):
            self.deliver(0, ends=True)
            self.turn(2)
            for done in [s for s in self.live if s.state is State.DONE]:
                assert done.finish_reason or done.error or done.num_due == 0
                self.scheduler.remove(done)
                self.live.remove(done)
        assert (self.live, self.scheduler.pool.num_used) == ([], 0)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=150, stateful_step_count=40)
