"""With a state or a window, tokens and logprobs still do not depend on how a request was served."""

import asyncio
from dataclasses import replace

import pytest

from support.in_process import (
    TRANSPORTS,
    at_rest,
    generate,
    random_prompt,
    request,
    running_engine,
    running_worker,
    send_request,
)
from support.worker_pool import alone as stream_alone
from support.worker_pool import running_pool, stream

NATIVE, MOCK = {"engine": "builtin", "kernels": "native"}, {"engine": "mock"}
QUICK = {"qwen3_5": NATIVE, "gemma3": NATIVE, "qwen3_5 mock": MOCK, "gemma3 mock": MOCK}
SLOW = dict.fromkeys(["qwen3_5_moe", "qwen3_next", "lfm2", "gpt_oss", "mistral"], NATIVE)
SLOW["qwen3_5 int8"] = NATIVE | {"quantization": "int8", "kv_cache_dtype": "int8"}
NO_PROPOSALS = {"speculative_config": {"method": "none"}}
PROMPT = random_prompt(100)
SUBJECT = replace(request(PROMPT, max_tokens=60, temperature=1.0, seed=11), num_logprobs=2)


@pytest.fixture(params=[*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def case(request):
    return request.param


@pytest.fixture
def model(case, model_of):
    return model_of(case.split()[0])


@pytest.fixture
def kind(case):
    return (QUICK | SLOW)[case]


@pytest.fixture
async def alone(model, kind):
    async with running_engine(model, **kind | NO_PROPOSALS) as engine:
        assert engine.card.has_state or engine.card.window_size
        answer = await generate(engine, SUBJECT)
    assert len(set(answer.tokens)) > 5, "a model that repeats itself would hide mistakes"
    return answer


@pytest.mark.parametrize("step_tokens", [1, 7, 16, 45])
async def test_chunked_among_others(model, kind, alone, step_tokens):
    others = [request(PROMPT[: 30 * n] + random_prompt(9, seed=n + 1), 20) for n in range(3)]
    settings = kind | {"threads": 2, "max_num_batched_tokens": step_tokens}
    async with running_engine(model, **settings) as engine:
        answers = await asyncio.gather(*(generate(engine, each) for each in [*others, SUBJECT]))
        assert answers[-1].reply == alone.reply
        assert answers[-1].prompt.cached_tokens == 48


async def test_preempted(model, kind, alone):
    async with running_engine(model, kv_cache_tokens=224, **kind) as engine:
        older = [request(random_prompt(20, seed), max_tokens=200) for seed in range(1, 4)]
        answers = await asyncio.gather(*(generate(engine, each) for each in [*older, SUBJECT]))
        assert answers[-1].reply == alone.reply
        assert engine.load().preemptions > 0


async def test_from_the_cache_and_from_the_end_of_a_reply(model, kind, alone):
    follow_up = replace(SUBJECT, prompt=[*PROMPT, *alone.tokens, 5, 6])
    async with running_engine(model, **kind | NO_PROPOSALS) as engine:
        await generate(engine, SUBJECT)
        again, later = await generate(engine, SUBJECT), await generate(engine, follow_up)
        salted = await generate(engine, replace(follow_up, cache_salt="another tenant"))
    assert (again.reply, again.prompt.cached_tokens) == (alone.reply, 96)
    assert (later.prompt.cached_tokens, salted.prompt.cached_tokens) == (144, 0)
    assert later.reply == salted.reply


@pytest.mark.parametrize("num_right", [0, 1, 5, 23])
async def test_speculated(model, kind, alone, num_right):
    async def propose(sequences, *_):
        """So many right tokens, and then wrong ones."""
        (sequence,) = sequences
        right = alone.tokens[len(sequence.tokens) - len(PROMPT) : -1][:23]
        return {sequence: right[:num_right] + [int(not token) for token in right[num_right:]]}

    async with running_engine(model, **kind) as engine:
        engine._steps.speculator.propose = propose
        answer = await generate(engine, SUBJECT)
        assert (answer.reply, answer.proposed > 40) == (alone.reply, True)
        assert answer.accepted == 59 - -(-59 // (num_right + 1))
        # The reply's checkpoints were saved while proposals were replayed.
        engine._steps.speculator = None
        resumed = await generate(engine, replace(SUBJECT, output=alone.tokens[:50]))
        assert (resumed.tokens, resumed.scores) == (alone.tokens[50:], alone.scores[50:])
        assert resumed.prompt.cached_tokens == 144


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_disaggregated(model, tmp_path, kind, alone, transport):
    settings = kind | {"kv_transport": transport, "max_num_batched_tokens": 40}
    async with (
        running_worker(model, "prefill", tmp_path, **settings) as prefill,
        running_worker(model, "decode", tmp_path, **settings) as decode,
    ):
        for length, transferred in (70, 64), (100, 32):  # The second goes on from the first.
            sent = replace(SUBJECT, prompt=PROMPT[:length])
            answer = await send_request(decode.card, sent, prefill.card)
            assert (answer.prompt.transferred_tokens, answer.prompt.fallback) == (transferred, None)
        assert (answer.reply, answer.prompt.transport) == (alone.reply, transport)
        await at_rest(prefill, decode)


@pytest.mark.parametrize("cause", ["lost", "moved"])
async def test_killed_or_drained_at_every_token(model, tmp_path, kind, cause):
    prompt, length = PROMPT[:41], 18  # The reply passes every place in a block.
    expected = await stream_alone(model, tmp_path, prompt, kind, max_tokens=length)
    async with running_pool(model, tmp_path, kind, max_attempts=100) as pool:
        await asyncio.gather(*(pool.add(steps=1) for _ in range(length)))
        asked = asyncio.create_task(stream(pool.http, prompt, max_tokens=length))
        for position in range(1, length):
            worker = await pool.serving_at(position)
            if cause == "lost":
                await worker.kill()
            else:
                await pool.http.post(f"/admin/workers/{worker.id}/drain")
        assert (await asked).answer == expected.answer
        handovers = (await pool.latest())["handovers"]
        places = [(each["cause"], each["at_token"]) for each in handovers]
        assert places == [(cause, position) for position in range(1, length)]
        if cause == "moved":
            recomputed = [each["recomputed_tokens"] for each in handovers]
            assert recomputed == [(40 + position) % 16 for position in range(1, length)]
