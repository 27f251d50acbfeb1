"""Which children the supervisor gives up, and when."""

import pytest

from baton.supervisor.watchdog import LOOK_S, Usage, Watchdog


def verdict(usages_at, heartbeats=False, is_stuck=False, is_loading=False, passed_s=LOOK_S):
    """The seconds of looks until one, and its words. None if ten minutes bring none."""
    watchdog = Watchdog(130, is_loading, is_stuck)
    for number in range(1, int(600 / LOOK_S)):
        if heartbeats:
            watchdog.note_heartbeat()
        if words := watchdog.look(usages_at(number * LOOK_S), passed_s):
            return pytest.approx(number * LOOK_S, abs=2 * LOOK_S), words
    return None


def asleep(_):
    return [Usage(1, 3.0, 9)]


def spinning(now_s):
    return [Usage(1, 4 * now_s, 9, wants_to_run=True)]


def starved(now_s):
    return [Usage(1, now_s / 100, 9, wants_to_run=True)]


def throttled(now_s):
    return [Usage(1, 3.0, int(now_s), is_stopped=True)]


@pytest.mark.parametrize("is_loading", [False, True])
def test_a_stopped_process_is_named_even_if_its_parent_answers(is_loading):
    usages = [Usage(1, 3.0, 9), Usage(2, 3.0, 9, is_stopped=True)]
    found = verdict(lambda _: usages, heartbeats=True, is_loading=is_loading)
    assert found == (5, "pid 2 has been frozen for 5 s")


@pytest.mark.parametrize(("usages_at", "seconds"), [(asleep, 10), (spinning, 20)])
def test_a_silent_child_and_a_stuck_engine_have_hung(usages_at, seconds):
    assert verdict(usages_at) == (seconds, "it has hung")
    assert verdict(usages_at, heartbeats=True, is_stuck=True) == (seconds, "its engine has hung")
    assert verdict(usages_at, heartbeats=True) is None


@pytest.mark.parametrize("usages_at", [starved, throttled])
def test_a_child_that_gets_little_of_the_machine_has_not(usages_at):
    assert verdict(usages_at) is None
    assert verdict(usages_at, heartbeats=True, is_stuck=True) is None


def test_loading_may_take_any_time_while_something_happens():
    assert verdict(spinning, is_loading=True) is None
    assert verdict(asleep, is_loading=True) == (130, "it has hung while starting")


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_hour_in_which_the_supervisor_slept_too_does_not_count(is_stopped):
    watchdog, usages = Watchdog(130, is_loading=False), [Usage(1, 3.0, 9, is_stopped)]
    assert [watchdog.look(usages, each) for each in (LOOK_S, 3600, LOOK_S)] == [None] * 3
