"""On the native kernels, speculation changes no bit of a reply or of the KV that it leaves."""

import asyncio
from dataclasses import replace
from random import Random

import pytest
from safetensors.numpy import load_file, save_file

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
from support.speculation import OFF, Adversary, resumed, with_draft

NATIVE = {"engine": "builtin", "kernels": "native"}
PROPOSERS = "ngram", "draft", "grammar", "adversary", "all"


def rivals(requests):
    """Two requests that a pool of 192 tokens admits together, but in which neither can finish.

    With no grammar to compile they arrive before the first step, so one is always preempted.
    """
    long = {"max_tokens": 130, "stop_token_ids": frozenset()}
    return [
        replace(each, id=f"rival-{n}", prompt=random_prompt(33, seed=4 + n), **long)
        for n, each in enumerate([each for each in requests if not each.grammar][-2:])
    ]


def cached_kv(engine):
    contents, blocks = {}, engine.memory.bytes.reshape(engine.memory.num_blocks, -1)
    for block_hash in engine.cached_hashes():
        with engine.pinned([block_hash]) as pages:
            contents[block_hash] = blocks[list(pages[block_hash])].tobytes()
    return contents


async def plain_answers(model, requests, **settings):
    """The answers of an engine that serves one request at a time, and the KV that it cached."""
    async with running_engine(model, **NATIVE | OFF | settings) as engine:
        answers = [await generate(engine, each) for each in requests]
        assert not any(answer.proposed for answer in answers)
        return answers, cached_kv(engine)


def choose(rig, proposer, requests, expected, draft):
    """Returns the settings that go with the proposer."""
    own = {"adversary": Adversary(requests, [each.tokens for each in expected]), "all": None}
    rig.only = own.get(proposer, proposer)
    return NATIVE | (with_draft(draft) if proposer in ("draft", "all") else {})


def assert_speculated(proposer, answers):
    proposed, accepted = sum(a.proposed for a in answers), sum(a.accepted for a in answers)
    assert 0 < accepted <= proposed
    assert accepted > 0.8 * proposed if proposer == "grammar" else accepted < proposed


def assert_same_kv(engine, expected):
    found = cached_kv(engine)
    assert found
    assert [name for name, content in found.items() if content != expected[name]] == []


@pytest.mark.parametrize(
    ("seed", "proposer"),
    [
        pytest.param(seed, proposer, marks=[pytest.mark.slow] * (seed > 0 or proposer == "all"))
        for seed in range(8)
        for proposer in PROPOSERS
    ],
)
async def test_random_requests_get_the_same_replies_under_any_load(
    rig, tiny_model, tiny_draft, proposer, seed
):
    requests = random_requests(rng := Random(seed))
    requests = rivals(requests) + requests
    common = rng.choice([{}, {"quantization": "int8"}, {"block_size": 32}]) if seed else {}
    expected, kv = await plain_answers(tiny_model, requests, **common)
    settings, answers = choose(rig, proposer, requests, expected, tiny_draft) | common, []
    loads = [
        {"max_num_seqs": rng.choice([1, 2, 64]), "threads": 2},
        {"max_num_seqs": 3, "max_num_batched_tokens": rng.randint(4, 9)},
        {"kv_cache_tokens": 192},
    ]
    for load in loads:
        async with running_engine(tiny_model, **settings | load) as engine:
            answers += await asyncio.gather(*(generate(engine, each) for each in requests))
            assert [a.reply for a in answers[-len(requests) :]] == [a.reply for a in expected]
            assert_same_kv(engine, kv)
            assert engine.load().used_blocks == 0
            assert (engine.load().preemptions > 0) == ("kv_cache_tokens" in load)
    assert_speculated(proposer, answers)


@pytest.mark.parametrize(
    "proposer", [pytest.param(p, marks=[pytest.mark.slow] * (p != "adversary")) for p in PROPOSERS]
)
async def test_handed_off_and_resumed_requests_get_the_same_replies(
    rig, tiny_model, tiny_draft, tmp_path, proposer
):
    requests = random_requests(rng := Random(100))
    expected, kv = await plain_answers(tiny_model, requests)
    settings = choose(rig, proposer, requests, expected, tiny_draft)
    async with (
        running_worker(tiny_model, "prefill", tmp_path, **settings) as prefill,
        running_worker(tiny_model, "decode", tmp_path, **settings) as first,
        running_worker(tiny_model, "decode", tmp_path, **settings) as second,
    ):
        answers = [await send_request(first.card, each, prefill.card) for each in requests]
        assert [answer.reply for answer in answers] == [answer.reply for answer in expected]
        assert_speculated(proposer, answers)
        assert any(answer.prompt.transferred_tokens for answer in answers)

        rests = []  # They start from the blocks that the first worker wrote as it speculated.
        for each, right in zip(requests, expected, strict=True):
            cut = rng.randrange(len(right.tokens))
            rest = await send_request(
                second.card, resumed(each, right.tokens, cut), holder=first.card
            )
            assert (rest.tokens, rest.scores) == (right.tokens[cut:], right.scores[cut:])
            rests.append(rest)
        assert_speculated(proposer, rests)
        assert any(rest.prompt.transferred_tokens for rest in rests)
        await at_rest(prefill, first, second)
        assert_same_kv(second.engine, kv)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
async def test_proposals_may_cross_segments_of_attention_after_a_shared_prefix(
    rig, tiny_model, dtype
):
    requests = [
        replace(request(random_prompt(length), 40), num_logprobs=2)
        for length in (240, 245, 250, 495, 505, 1024 - 40)
    ]
    expected, kv = await plain_answers(tiny_model, requests, kv_cache_dtype=dtype)
    settings = choose(rig, "adversary", requests, expected, None) | {"kv_cache_dtype": dtype}
    async with running_engine(tiny_model, threads=3, **settings) as engine:
        answers = await asyncio.gather(*(generate(engine, each) for each in requests))
        assert [answer.reply for answer in answers] == [answer.reply for answer in expected]
        assert_speculated("adversary", answers)
        assert_same_kv(engine, kv)


async def test_a_rejected_token_whose_kv_is_not_finite_harms_no_reply(rig, model_copy):
    poison = poison_a_token(model_copy)
    requests = [replace(request(range(3, 20 + n), 60), logit_bias={poison: -100}) for n in range(3)]
    expected, kv = await plain_answers(model_copy, requests)
    rig.only = Adversary(requests, [each.tokens for each in expected], wrong_tokens=[poison])
    async with running_engine(model_copy, **NATIVE) as engine:
        answers = [await generate(engine, each) for each in requests]
        assert [answer.reply for answer in answers] == [answer.reply for answer in expected]
        assert_speculated("adversary", answers)
        assert_same_kv(engine, kv)


def poison_a_token(model, token=300):
    weights = load_file(file := model / "model.safetensors")
    weights["model.embed_tokens.weight"][token] = float("nan")
    save_file(weights, file, {"format": "pt"})
    return token
