"""Queueing each forward pass behind the step before changes no reply and no cached entry.

The native kernels stand in for a GPU, since their results do not depend on the batch.
"""

import asyncio
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import inf
from random import Random

import numpy as np
import pytest

from baton.engine.cache.spec import PLAIN
from baton.engine.load_report import measure_load
from baton.engine.model_backend import ModelBackend
from baton.engine.overlap import policy
from baton.engine.slots import fairness
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.speculator import Speculator
from baton.kernels.model import MAX_EXTRA_LOGIT_ROWS
from baton.kernels.native.model import NativeModel
from baton.runtime.errors import EngineError
from baton.runtime.requests import Route
from baton.runtime.thinking import ThinkingBudget
from support.in_process import (
    at_rest,
    generate,
    random_prompt,
    request,
    running_engine,
    running_worker,
    send_request,
)
from support.inputs.requests import random_requests
from support.schedulers import BOTH, CheckedWorker, sequence_of
from support.speculation import OFF, Adversary, Rig, timing
from support.waiting import until

NATIVE = {"engine": "builtin", "kernels": "native"}
SLOW = "llama", "lfm2", "gpt_oss", "mistral"
FAMILIES = pytest.mark.parametrize(
    "family", ["qwen3_5", "gemma3", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)]
)


@pytest.fixture
def model(family, model_of, tiny_model):
    return tiny_model if family == "llama" else model_of(family)


@pytest.fixture
def overlap(monkeypatch):
    """Makes the given engines overlap their steps, and returns a list that gains those steps."""

    def begin(model, batch, real=NativeModel.begin):
        if fed := batch.fed:
            batch.tokens[fed.rows] = np.asarray(fed.sampled)[fed.sources]
        real(model, batch)

    def turn_on(*engines):
        steps = []
        for engine in engines:
            backend = engine.step_thread.backend
            backend.runs_ahead = True
            backend.run = lambda step, b=backend: steps.append(step) or ModelBackend.run(b, step)
        return steps

    monkeypatch.setattr(NativeModel, "begin", begin)
    monkeypatch.setattr(policy, "_MAX_STEP_IN_GAPS", inf)
    return turn_on


def mixed_requests():
    budget = ThinkingBudget(3, opener="", closer="</think>", closing_tokens=[7, 8, 9])
    thinker = replace(request(random_prompt(20), 20, temperature=1.0), thinking_budget=budget)
    rivals = [request(random_prompt(33, seed), 130, temperature=1.0) for seed in (4, 5)]
    stop = {"stop_token_ids": {5}, "logit_bias": {5: 100.0}, "min_tokens": 11}
    stopper = replace(request(random_prompt(20, seed=6), 20), **stop)  # It stops as a block fills.
    return [*rivals, thinker, stopper, *random_requests(Random(0))]


async def plain_replies(model, requests):
    async with running_engine(model, **NATIVE | OFF) as engine:
        return [await generate(engine, each) for each in requests]


async def serve_together(engine, requests):
    answers = await asyncio.gather(*(generate(engine, each) for each in requests))
    await until(lambda: engine.load().used_blocks == 0)
    return answers


def replies(answers):
    return [answer.reply for answer in answers]


@FAMILIES
async def test_random_requests_get_the_same_replies_under_any_load(model, overlap):
    expected = await plain_replies(model, requests := mixed_requests())
    assert "7, 8, 9" in str(expected[2].tokens), "the thinking budget must force its tokens"
    for load in {}, {"max_num_seqs": 3, "max_num_batched_tokens": 8}, {"kv_cache_tokens": 192}:
        async with running_engine(model, **NATIVE | OFF | load) as engine:
            steps = overlap(engine)
            assert replies(await serve_together(engine, requests)) == replies(expected)
            assert (engine.load().preemptions > 0) == ("kv_cache_tokens" in load)
        assert any(step.is_queued for step in steps)
        assert load or any(step.wasted for step in steps)


@FAMILIES
@pytest.mark.parametrize("step_tokens", [16, 40])
async def test_the_same_blocks_and_checkpoints_are_cached(model, overlap, step_tokens):
    wanted, found = request(random_prompt(70), 50, temperature=1.0), []
    for overlaps in False, True:
        settings = NATIVE | OFF | {"max_num_batched_tokens": step_tokens}
        async with running_engine(model, **settings) as engine:
            steps = overlap(engine) if overlaps else []
            await serve_together(engine, [wanted])
            pages = engine.memory.bytes.reshape(engine.memory.num_blocks, -1)
            with engine.pinned(engine.cached_hashes()) as entries:
                # Only the start is compared, since an entry need not fill its pages.
                found.append({name: pages[at[0], :64].tobytes() for name, at in entries.items()})
    assert all(step.is_queued for step in steps[1:])
    assert found[0] == found[1]


@FAMILIES
async def test_handed_off_requests_get_the_same_replies(model, overlap, tmp_path):
    requests = [request(random_prompt(n), 20, temperature=1.0) for n in (49, 70, 100, 100)]
    expected = await plain_replies(model, requests)
    settings = NATIVE | OFF | {"max_num_batched_tokens": 16}
    async with (
        running_worker(model, "prefill", tmp_path, **settings) as prefill,
        running_worker(model, "decode", tmp_path, **settings) as decode,
    ):
        prefill_steps, _ = overlap(prefill.engine), overlap(decode.engine)
        sent = (send_request(decode.card, each, prefill.card) for each in requests)
        assert replies(answers := await asyncio.gather(*sent)) == replies(expected)
        assert not any(answer.prompt.fallback for answer in answers)
        assert any(step.is_queued for step in prefill_steps)
        await at_rest(prefill, decode)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize(("cost_ms", "speculates"), [(4000, True), (inf, False)])
async def test_proposals_interrupt_the_overlap_only_if_they_gain_more(
    model, overlap, monkeypatch, cost_ms, speculates
):
    requests = [request(random_prompt(20, n), 90, temperature=1.0) for n in range(2)]
    expected, rig = await plain_replies(model, requests), Rig(monkeypatch)
    rig.only = Adversary(requests, [answer.tokens for answer in expected])
    monkeypatch.setattr(policy.OverlapPolicy, "proposals_cost_ms", cost_ms)
    async with running_engine(model, **NATIVE) as engine:
        steps, engine.timing_fit.timing = overlap(engine), lambda: rig.timing
        answers = await serve_together(engine, requests)
    assert replies(answers) == replies(expected)
    assert any(answer.accepted for answer in answers) == speculates
    assert any(step.is_queued for step in steps[2:])


@pytest.mark.parametrize("spec", [PLAIN, BOTH], ids=["plain", "both"])
def test_a_duplicates_pages_are_not_freed_under_the_step_that_reads_them(spec):
    worker, wanted = CheckedWorker(200, spec=spec, overlaps=True), request([1, 2], 30)
    for _ in range(2):
        worker.add(sequence_of(wanted.prompt, wanted))
    while worker.scheduler.num_admitted + worker.scheduler.num_waiting:
        worker.turn()
        worker.check(quarantined=[])
    assert worker.pool.num_used == 0


def test_a_prompt_whose_first_reply_step_is_queued_reports_no_work_left():
    scheduler, wanted = CheckedWorker(20).scheduler, request([1, 2], 30)
    scheduler.add(sequence_of(wanted.prompt, wanted))
    assert scheduler.schedule()
    assert scheduler.schedule_ahead()
    load = measure_load(scheduler, timing(10, 1), now_ms=0, step_end_ms=20)
    assert [each.work_ms for each in load.queue] == [load.admitted_work_ms] == [0]


async def test_one_reply_that_copies_text_does_not_stand_for_a_whole_batch():
    """Steps take 10 ms, and rows are free, so each token of 64 replies is worth 10 / 64 ms."""
    prompts = [[1, 2] * 40, *([*range(80)] for _ in range(63))]
    replies = [sequence_of(prompt, request(prompt, 100)) for prompt in prompts]
    with closing(Speculator([NgramProposer()], max_proposals=8)) as speculator:
        ask = partial(speculator.expected_gain_ms, replies, 512, timing(10, 0), False)
        gains_ms = [await ask() for _ in range(12)][4:]
    assert all(4 * 10 / 64 < each < 8 * 10 / 64 for each in gains_ms)


async def test_a_cancelled_request_disturbs_no_other(tiny_model, overlap):
    kept, dropped = (request(random_prompt(20, n), 40, temperature=1.0) for n in range(2))
    (expected,) = await plain_replies(tiny_model, [kept])
    async with running_engine(tiny_model, **NATIVE | OFF) as engine:
        steps = overlap(engine)
        task = asyncio.create_task(engine.generate(dropped, lambda _: task.cancel()))
        assert replies(await serve_together(engine, [kept])) == [expected.reply]
    assert task.cancelled()
    assert sum(len(step.wasted) for step in steps) == 1


async def test_a_forward_pass_that_fails_ahead_fails_its_requests_and_no_later_ones(
    tiny_model, overlap, monkeypatch
):
    (expected,) = await plain_replies(tiny_model, [wanted := request(random_prompt(20))])
    async with running_engine(tiny_model, **NATIVE | OFF) as engine:
        overlap(engine)
        with monkeypatch.context() as patch:
            real = NativeModel.begin
            patch.setattr(NativeModel, "begin", lambda m, b: 1 / 0 if b.fed else real(m, b))
            with pytest.raises(EngineError, match="division by zero"):
                await generate(engine, wanted)
        assert replies(await serve_together(engine, [wanted])) == [expected.reply]


async def test_a_waiting_request_still_gets_its_turn(tiny_model, overlap, monkeypatch):
    monkeypatch.setattr(fairness, "TURN_TOKENS", 8)
    monkeypatch.setattr(fairness, "SLOT_TOKENS", 1)
    long, short, ended = request(random_prompt(20), 200), request(random_prompt(20, 1), 2), []
    async with running_engine(tiny_model, max_num_seqs=1, **NATIVE | OFF) as engine:
        overlap(engine)
        await asyncio.gather(
            *(engine.generate(each, ended.append, Route(group=each.id)) for each in (long, short))
        )
    assert [each.request_id for each in ended if each.finish_reason] == [short.id, long.id]


async def test_scored_prompts_share_a_steps_rows_of_logits(tiny_model, overlap):
    scored = {"num_logprobs": 0, "scores_prompt": True}
    requests = [replace(request(random_prompt(200, n), 2), **scored) for n in range(6)]
    expected = await plain_replies(tiny_model, requests)
    async with running_engine(tiny_model, max_num_batched_tokens=2048, **NATIVE | OFF) as engine:
        steps = overlap(engine)
        assert replies(await serve_together(engine, requests)) == replies(expected)
    num_rows = [sum(len(c.tokens) for c in step.chunks if c.wants_all_logits) for step in steps]
    assert (max(num_rows), sum(num_rows)) == (MAX_EXTRA_LOGIT_ROWS, 6 * 200)
