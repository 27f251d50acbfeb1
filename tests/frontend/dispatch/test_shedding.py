"""How much of a flood reaches the router."""

from contextlib import suppress

import pytest

from baton.frontend.dispatch.shedding import Shedding
from baton.runtime.errors import Overloaded

REFUSAL = Overloaded("the cluster is overloaded", 7)


def offer(shedding, rate, capacity, seconds, start_ms=0):
    """The requests a second that are judged, and that are served. Unused room is soon lost."""
    num_judged, num_served, room = 0, 0, 0.0
    for n in range(rate * seconds):
        now_ms, room = start_ms + 1000 * n / rate, min(room + capacity / rate, 3)
        with suppress(Overloaded):
            shedding.check("flood", now_ms)
            num_judged += 1
            if room >= 1:
                shedding.note_admission("flood")
                num_served, room = num_served + 1, room - 1
            else:
                shedding.note_refusal("flood", REFUSAL, now_ms)
    return num_judged / seconds, num_served / seconds


@pytest.mark.parametrize("capacity", [0, 2, 20, 300])
def test_a_flood_fills_all_the_room_and_most_of_it_is_never_judged(capacity):
    offer(shedding := Shedding(), 3000, capacity, seconds=3)
    num_judged, num_served = offer(shedding, 3000, capacity, seconds=5, start_ms=3000)
    assert 5 * num_served >= 0.99 * 5 * capacity - 1  # The last may not have had its room yet.
    assert num_judged <= 3 * capacity + 35


def test_twice_the_capacity_is_all_judged():
    assert offer(Shedding(), 200, 100, seconds=20)[0] == 200


def test_only_the_flood_is_shed_with_the_routers_answer_and_not_for_long():
    offer(shedding := Shedding(), 1000, 0, seconds=1)
    with pytest.raises(Overloaded, match="the cluster is overloaded") as raised:
        _ = [shedding.check("flood", 1000) for _ in range(2)]
    assert raised.value.retry_after_s == 7
    shedding.check("another", 1000)
    assert offer(shedding, 10, 10, seconds=1, start_ms=5000)[0] == 10


def test_a_stray_refusal_does_not_shed_a_burst_that_is_still_being_tokenized():
    (shedding := Shedding()).note_refusal("batch job", REFUSAL, 0)
    num_judged = 0
    for _ in range(500):
        with suppress(Overloaded):
            shedding.check("batch job", 3000)
            num_judged += 1
    assert num_judged == 500


def test_callers_that_have_gone_are_forgotten():
    shedding = Shedding()
    for n in range(10_000):
        shedding.note_refusal(n, REFUSAL, 10 * n)
    assert len(shedding._refused) <= 501
