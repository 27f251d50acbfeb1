from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from baton.router.plan import Prompt
from baton.router.router import Router
from baton.runtime.errors import Unavailable
from baton.runtime.events import Load, Report
from baton.runtime.settings import RouterSettings
from support.cards import FINGERPRINT, MODEL, worker_card


def names(num_blocks, topic="x"):
    return [f"{topic}{n}".encode() for n in range(num_blocks)]


def prompt(num_blocks, topic="x"):
    return Prompt(16 * num_blocks + 1, {FINGERPRINT: names(num_blocks, topic)})


def router_of(*workers, **settings):
    """Workers whose ids start with p do prefill."""
    router = Router(RouterSettings(**settings), Random(0))
    for worker in workers:
        router.add(worker_card(worker, "prefill" if worker.startswith("p") else "decode"))
    return router


def cache(router, worker, num_blocks):
    router.apply(worker, Report(1, True, names(num_blocks), (), Load()))


def chosen(plan):
    return plan.decode.worker, plan.prefill and plan.prefill.worker


def send(router, prompt):
    plan = router.plan(prompt)
    return chosen(plan), router.book(plan)


@pytest.mark.parametrize(("weight", "winner"), [(1, "cold"), (1.5, "warm"), (0, "cold")])
def test_kv_weighs_blocks_to_compute_against_blocks_in_use(weight, winner):
    router = router_of("warm", kv_overlap_score_weight=weight)
    send(router, prompt(10, "other"))[1].prefilled()
    cache(router, "warm", 8)
    router.add(worker_card("cold"))
    # warm costs weight * 2 + 11, and cold weight * 10.
    assert router.plan(prompt(10)).decode.worker == winner


def test_kv_follows_the_cache_in_both_pools():
    router = router_of("d1", "d2", "p1", "p2", disaggregation="always")
    cache(router, "d2", 2)
    cache(router, "p1", 9)
    assert chosen(router.plan(prompt(10))) == ("d2", "p1")


@pytest.mark.parametrize("mode", ["kv", "least-loaded", "round-robin"])
def test_a_burst_is_spread_evenly_before_any_report(mode):
    router = router_of("d1", "d2", "d3", "p1", "p2", mode=mode, disaggregation="always")
    plans = [send(router, prompt(5, topic=f"t{n}-"))[0] for n in range(12)]
    counts = Counter(worker for plan in plans for worker in plan)
    assert counts == {"d1": 4, "d2": 4, "d3": 4, "p1": 6, "p2": 6}


def test_least_loaded_takes_the_worker_whose_request_ended():
    router = router_of("d1", "d2", "d3", mode="least-loaded")
    (worker, _), booking = [send(router, prompt(5)) for _ in range(3)][1]
    booking.close()
    assert router.plan(prompt(5)).decode.worker == worker


def test_random_ignores_the_cache_and_reaches_every_worker():
    router = router_of("d1", "d2", mode="random")
    cache(router, "d1", 5)
    counts = Counter(router.plan(prompt(5)).decode.worker for _ in range(400))
    assert 160 < counts["d1"] < 240


def test_always_has_nothing_to_disaggregate_without_a_whole_uncached_block():
    router = router_of("d", "p", disaggregation="always")
    assert chosen(router.plan(Prompt(16, {FINGERPRINT: names(1)}))) == ("d", None)
    assert chosen(router.plan(prompt(1))) == ("d", "p")
    cache(router, "d", 1)
    assert chosen(router.plan(prompt(1))) == ("d", None)


def test_never_leaves_prefill_workers_idle():
    assert chosen(router_of("d", "p", disaggregation="never").plan(prompt(50))) == ("d", None)


def test_auto_disaggregates_unless_the_prefill_worker_has_much_more_to_do():
    router = router_of("d", "p")
    plan, long_one = send(router, prompt(100, "long"))
    assert plan == ("d", "p")
    assert chosen(router.plan(prompt(5))) == ("d", None)
    long_one.prefilled()
    assert chosen(router.plan(prompt(5))) == ("d", "p")
    cache(router, "d", 45)
    assert chosen(router.plan(prompt(50))) == ("d", None)


@pytest.mark.parametrize(
    "difference",
    [
        {"model": replace(MODEL, fingerprint=replace(FINGERPRINT, kv_dtype="bfloat16"))},
        {"model": replace(MODEL, layout="other")},
        {"model": replace(MODEL, max_model_len=64)},
        {"transports": ("ucx",)},
    ],
)
def test_a_prefill_worker_that_does_not_match_is_never_chosen(difference):
    router = router_of("d", disaggregation="always")
    router.add(worker_card("p", "prefill", **difference))
    assert chosen(router.plan(prompt(5))) == ("d", None)


def test_bookings_return_to_zero_even_when_a_worker_leaves_first():
    router = router_of("d", "p", disaggregation="always")
    bookings = [send(router, prompt(5))[1] for _ in range(2)]
    router.remove("p")
    bookings += [send(router, prompt(5))[1]]
    for action in bookings[0].prefilled, *(booking.close for booking in bookings * 2):
        action()
    decode = router.plan(prompt(5)).decode
    assert (decode.requests, decode.queued_blocks, decode.active_blocks) == (0, 0, 0)


def test_prefill_workers_alone_cannot_serve():
    with pytest.raises(Unavailable):
        router_of("p").plan(prompt(5))
