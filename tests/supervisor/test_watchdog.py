"""Which children the supervisor replaces, and when."""

import pytest

from baton.supervisor.watchdog import CHECK_INTERVAL_S, ProcessSample, Watchdog


def verdict(
    samples_at, heartbeats=False, is_stuck=False, is_loading=False, elapsed_s=CHECK_INTERVAL_S
):
    """The seconds until the watchdog gives up, and its reason. None if it does not in 10 min."""
    watchdog = Watchdog(130, is_loading, is_stuck)
    for number in range(1, int(600 / CHECK_INTERVAL_S)):
        if heartbeats:
            watchdog.note_heartbeat()
        if words := watchdog.check(samples_at(number * CHECK_INTERVAL_S), elapsed_s):
            return pytest.approx(number * CHECK_INTERVAL_S, abs=2 * CHECK_INTERVAL_S), words
    return None


def asleep(_):
    return [ProcessSample(1, 3.0, 9)]


def spinning(now_s):
    return [ProcessSample(1, 4 * now_s, 9, is_runnable=True)]


def starved(now_s):
    return [ProcessSample(1, now_s / 100, 9, is_runnable=True)]


def throttled(now_s):
    return [ProcessSample(1, 3.0, int(now_s), is_stopped=True)]


@pytest.mark.parametrize("is_loading", [False, True])
def test_a_stopped_process_is_named_even_if_its_parent_answers(is_loading):
    samples = [ProcessSample(1, 3.0, 9), ProcessSample(2, 3.0, 9, is_stopped=True)]
    found = verdict(lambda _: samples, heartbeats=True, is_loading=is_loading)
    assert found == (5, "pid 2 has been frozen for 5 s")


@pytest.mark.parametrize(("samples_at", "seconds"), [(asleep, 10), (spinning, 20)])
def test_a_silent_child_and_a_stuck_engine_have_hung(samples_at, seconds):
    assert verdict(samples_at) == (seconds, "it has hung")
    assert verdict(samples_at, heartbeats=True, is_stuck=True) == (seconds, "its engine has hung")
    assert verdict(samples_at, heartbeats=True) is None


@pytest.mark.parametrize("samples_at", [starved, throttled])
def test_a_child_that_gets_little_of_the_machine_has_not_hung(samples_at):
    assert verdict(samples_at) is None
    assert verdict(samples_at, heartbeats=True, is_stuck=True) is None


def test_loading_may_take_any_time_while_something_happens():
    assert verdict(spinning, is_loading=True) is None
    assert verdict(asleep, is_loading=True) == (130, "it has hung while starting")


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_hour_in_which_the_supervisor_slept_too_does_not_count(is_stopped):
    watchdog, samples = Watchdog(130, is_loading=False), [ProcessSample(1, 3.0, 9, is_stopped)]
    assert [
        watchdog.check(samples, each) for each in (CHECK_INTERVAL_S, 3600, CHECK_INTERVAL_S)
    ] == [None] * 3
