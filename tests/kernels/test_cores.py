"""Workers on one host take the cores that their neighbours are not using."""

import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.kernels.cores import CoreShare
from baton.kernels.native.choice import choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.reference import ReferenceModel
from support.kernels import logits_at, make
from support.waiting import wait_for

NATIVE = partial(NativeModel, choose_kernels().library)
TOKENS, CUTS, BLOCKS = list(range(150)), [100, 149, 150], range(10)
TASKS = Path("/proc/self/task")


def neighbours(count, num_cores):
    table = np.zeros((2, count), np.int64)
    return [CoreShare(*table, slot, num_cores, 1, num_cores) for slot in range(count)]


def mark_busy(share, for_s):
    share.busy_until_ns[share.slot] = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + for_s * 1e9


@given(st.integers(1, 64), st.lists(st.booleans(), min_size=1, max_size=12).filter(any))
def test_busy_workers_divide_all_cores_evenly_with_at_least_one_each(num_cores, are_busy):
    everyone = neighbours(len(are_busy), num_cores)
    busy = [share for share, is_busy in zip(everyone, are_busy, strict=True) if is_busy]
    for share in busy:
        share.claim()
    counts = [share.claim() for share in busy]
    assert sum(counts) == max(num_cores, len(busy))
    assert max(counts) - 1 <= min(counts) >= 1


@pytest.mark.parametrize("for_s", [-0.001, 3600], ids=["dead or frozen", "before a reboot"])
def test_a_neighbour_that_no_longer_renews_its_claim_holds_no_core(for_s):
    own, other = neighbours(2, 8)
    mark_busy(other, for_s)
    assert own.claim() == 8


def threads_woken(model, helpers, before_each=lambda: None):
    """How many of the helper threads leave their sleep during some steps."""

    def statuses():
        lines = [(TASKS / each / "status").read_text().splitlines() for each in helpers]
        return [[line for line in each if "State" in line or "ctxt" in line] for each in lines]

    def settled():
        found = statuses()
        return all("sleeping" in each[0] for each in found) and found

    def step():
        before_each()
        logits_at(model, TOKENS, CUTS, BLOCKS)

    step()
    before = wait_for(settled)
    for _ in range(5):
        step()
    return sum(a != b for a, b in zip(before, wait_for(settled), strict=True))


@pytest.mark.skipif(not TASKS.exists(), reason="reads Linux's list of threads")
def test_a_native_step_borrows_an_idle_neighbours_cores_and_leaves_a_busy_ones():
    own, other = neighbours(2, 4)
    others = {path.name for path in TASKS.iterdir()}
    model, _ = make(NATIVE, own)
    helpers = sorted({path.name for path in TASKS.iterdir()} - others)
    assert len(helpers) == 3
    assert threads_woken(model, helpers, partial(mark_busy, other, 1.9)) == 1
    other.release()
    assert threads_woken(model, helpers) == 3


@pytest.mark.parametrize("build", [NATIVE, ReferenceModel], ids=["native", "torch"])
def test_a_model_holds_its_share_while_it_computes_and_frees_it_after(build):
    own, other = neighbours(2, 2)
    (model, _), done = make(build, own), threading.Event()

    def compute():
        while not done.is_set():
            logits_at(model, TOKENS, CUTS, BLOCKS)

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        wait_for(lambda: other.claim() == 1)
    finally:
        done.set()
        thread.join()
    assert own.busy_until_ns[own.slot] < time.clock_gettime_ns(time.CLOCK_MONOTONIC) + 5e6


def test_logits_are_the_same_bits_while_neighbours_come_and_go():
    expected = logits_at(make(NATIVE, 1)[0], TOKENS, CUTS, BLOCKS)
    own, *others = neighbours(3, 6)
    (model, _), done = make(NATIVE, own), threading.Event()

    def come_and_go():
        choices = np.random.default_rng(0)
        while not done.is_set():
            mark_busy(others[choices.integers(2)], choices.choice([-1, 1]))
            time.sleep(0)

    thread = threading.Thread(target=come_and_go)
    thread.start()
    try:
        for _ in range(40):
            np.testing.assert_array_equal(logits_at(model, TOKENS, CUTS, BLOCKS), expected)
    finally:
        done.set()
        thread.join()


def test_only_a_neighbour_that_is_busy_with_prompts_counts_as_prefilling():
    own, other = neighbours(2, 2)
    seen = []
    for is_prefill, for_s in (True, 1.9), (False, 1.9), (True, -1):
        other.note_step(is_prefill)
        mark_busy(other, for_s)
        seen.append(own.has_prefilling_neighbour())
    assert seen == [True, False, False]
