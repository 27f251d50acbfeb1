from baton.engine.block_pool import BlockPool
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import State
from baton.runtime.requests import PRIORITY_MS, Route
from support.in_process import request
from support.schedulers import sequence_of


def sequence(tokens, max_tokens=3, fetches_kv=False):
    return sequence_of(tokens, request(list(tokens), max_tokens), fetches_kv)


def lease(tokens):
    return sequence_of(tokens)


def scheduler_of(*sequences, blocks=16, seqs=8, budget=64):
    scheduler = Scheduler(BlockPool(blocks), seqs, budget)
    for added in sequences:
        scheduler.add(added)
    return scheduler


def step(scheduler):
    """Run one step, and give the (start, length) of each chunk."""
    scheduled = scheduler.schedule()
    scheduler.complete([[0]] * len(scheduled.sampling_inputs))
    return [(chunk.start, len(chunk.tokens)) for chunk in scheduled.chunks]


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


def test_leases_of_one_prefix_wait_for_the_one_that_is_fetching_it():
    first, second = lease(range(8)), lease(range(8))
    first.fetches_kv = True
    scheduler = scheduler_of(first, second)
    assert scheduler.schedule() is None
    scheduler.receive(first, 2)
    scheduler.end_fetch(first)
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
    sharing = sequence([*range(8), 50]), sequence([*range(8), 60])
    scheduler = scheduler_of(*sharing, sequence([70]))
    assert step(scheduler) == [(0, 9), (0, 1)]
    assert step(scheduler) == [(9, 1), (1, 1), (8, 1)]
    assert sharing[1].num_cached == 8


def test_the_youngest_request_is_preempted_and_then_goes_first():
    old, young, late = sequence(range(4), 5), sequence(range(10, 18), 2), sequence([20], 1)
    scheduler = scheduler_of(old, young, late, blocks=3)
    step(scheduler)
    step(scheduler)
    assert (young.state, list(young.blocks), scheduler.num_preemptions) == (State.WAITING, [], 1)
    while not young.finish_reason:
        assert late.state is State.WAITING
        step(scheduler)


def test_blocks_that_a_step_is_writing_outlive_a_cancel():
    cancelled = sequence(range(6))
    scheduler = scheduler_of(cancelled)
    scheduler.schedule()
    scheduler.remove(cancelled)
    assert scheduler.pool.num_used == 2
    scheduler.complete([[0]])
    assert scheduler.pool.num_used == 0
    assert scheduler.schedule() is None


def test_a_queued_lease_holds_nothing_until_its_whole_prefix_fits():
    first, second = lease(range(12)), lease([*range(4), *range(20, 28)])
    scheduler = scheduler_of(first, second, blocks=4)
    step(scheduler)
    assert scheduler.schedule() is None
    assert (len(first.blocks), len(second.blocks)) == (3, 0)
    scheduler.remove(first)
    assert step(scheduler) == [(4, 8)]


def test_a_lease_of_what_exists_passes_the_queue():
    scheduler = scheduler_of(sequence(range(9), 9), sequence([30]), seqs=1)
    step(scheduler)
    scheduler.add(fetch := lease(range(8)))
    assert (fetch.state, fetch.num_full_blocks) == (State.DONE, 2)


def test_fetches_take_at_most_half_the_pool_unless_there_is_only_one():
    large, small, third = (
        sequence(range(n, n + k), fetches_kv=True) for n, k in [(0, 21), (30, 7), (50, 7)]
    )
    scheduler = scheduler_of(
        large, small, third, sequence(range(70, 77), fetches_kv=True), blocks=8
    )
    assert (large.state, small.state) == (State.RECEIVING, State.WAITING)
    scheduler.remove(large)
    scheduler.schedule()
    assert (small.state, third.state, scheduler.num_waiting) == (State.RECEIVING,) * 2 + (1,)


def test_local_work_passes_a_fetch_that_waits_for_other_fetches():
    fetches_kv = (sequence(range(n, n + 17), fetches_kv=True) for n in (0, 20))
    assert step(scheduler_of(*fetches_kv, sequence([50]), blocks=16)) == [(0, 1)]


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
    monkeypatch.setattr(scheduler.pool, "match", lambda hashes: matches.append(1) or match(hashes))
    for _ in range(50):
        scheduler.add(sequence(range(21), fetches_kv=True))
    assert len(matches) == 50


def test_a_sampling_that_fails_ends_its_own_request_only():
    broken, healthy = sequence([1]), sequence([2])
    scheduler = scheduler_of(broken, healthy)
    scheduler.schedule()
    scheduler.complete([[None], [7]])
    assert ("not finite" in broken.error, healthy.tokens) == (True, [2, 7])
    assert step(scheduler) == [(1, 1)]


def test_a_short_prompt_does_not_wait_for_one_block_of_a_long_fetch():
    scheduler = scheduler_of(sequence(range(41), fetches_kv=True), sequence([*range(4), 99]))
    assert step(scheduler) == [(0, 5)]


def test_a_lease_does_not_wait_for_a_fetch_of_the_same_prefix():
    scheduler = scheduler_of(sequence(range(9), fetches_kv=True), lease(range(8)))
    assert step(scheduler) == [(0, 8)]


def test_the_higher_number_is_preempted_though_it_is_the_older():
    old, young = sequence(range(4), 5), sequence(range(10, 18), 2)
    old.apply_route(Route(priority=1), now_ms=0)
    scheduler = scheduler_of(old, blocks=4)
    step(scheduler)
    scheduler.add(young)
    step(scheduler)
    step(scheduler)
    assert (old.state, young.finish_reason) == (State.WAITING, "length")


def test_a_lower_number_passes_the_queue_but_not_one_that_has_waited_a_level_longer():
    aged, usual, urgent = (sequence(range(n), max_tokens=1) for n in (1, 2, 3))
    aged.apply_route(Route(), now_ms=0)
    usual.apply_route(Route(), now_ms=PRIORITY_MS)
    urgent.apply_route(Route(priority=-1), now_ms=PRIORITY_MS + 1)
    assert step(scheduler_of(aged, usual, urgent)) == [(0, 1), (0, 3), (0, 2)]


def test_a_paused_request_gives_up_its_place_and_keeps_its_blocks():
    paused = sequence(range(9), 9)
    scheduler = scheduler_of(paused, sequence([30], max_tokens=1), seqs=1)
    step(scheduler)
    scheduler.pause(paused)
    assert step(scheduler) == [(0, 1)]
    assert (scheduler.schedule(), scheduler.pool.num_used) == (None, 3)
    scheduler.remove(paused)
    assert scheduler.pool.num_used == 0
