"""A key or a value that float16 cannot hold fails the requests that need it, and no others."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.runtime.errors import EngineError
from support.in_process import (
    complete,
    generate,
    random_prompt,
    request,
    running_cluster,
    running_engine,
    running_worker,
    send_request,
    undisturbed,
)
from support.models import END_OF_TURN, logits_from, save_model, save_tokenizer
from support.waiting import until

REAL = {"engine": "builtin"}
LARGE = END_OF_TURN  # Random prompts never have it.
# Two whole blocks come before the large token, which shares a tile of queries with their last rows.
PREFIX = random_prompt(32)
OVERFLOWING = [*PREFIX, LARGE, *random_prompt(30, seed=1)]
HEALTHY = request(PREFIX + random_prompt(5, seed=2))
REMEDY = "exceeds 65,504.*--kv-cache-dtype bfloat16"


def save_overflowing(folder, projection="v_proj", family="llama", **changes):
    """Only `LARGE` has the first feature, which adds about 850,000 to one key or value."""
    save_tokenizer(folder)
    oracle = save_model(folder, family, **changes)
    embeddings, attention = oracle.model.embed_tokens.weight, oracle.model.layers[0].self_attn
    with torch.no_grad():
        embeddings[:, 0], embeddings[LARGE, 0] = 0, 10
        oracle.model.layers[0].input_layernorm.weight[0] = 1
        getattr(attention, projection).weight[0, 0] = 1e5
        attention.o_proj.weight[:, :: attention.head_dim] *= 1e-5  # The rest stays in scale.
    oracle.save_pretrained(folder)
    return oracle


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflowing")
    return folder, save_overflowing(folder)


async def assert_fails(answer):
    with pytest.raises(EngineError, match=REMEDY):
        await answer


@pytest.mark.parametrize(
    "kernels",
    [
        pytest.param({"kernels": "native"}, id="native"),
        pytest.param({"kernels": "torch"}, id="torch"),
        pytest.param({"model_impl": "transformers"}, id="transformers", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
async def test_its_batch_its_prefix_and_its_blocks_harm_nobody(tmp_path, kernels, projection):
    save_overflowing(tmp_path, projection)
    settings = REAL | kernels | {"kv_cache_tokens": 128}
    neighbour = request(random_prompt(20, seed=3))
    later = [request(random_prompt(3 + 16 * n, seed=4)) for n in (0, 2, 7)]  # They fill the pool.
    async with running_engine(tmp_path, **settings) as engine:
        expected = [(await generate(engine, each)).tokens for each in (neighbour, HEALTHY, *later)]
    async with running_engine(tmp_path, **settings) as engine:
        failing = assert_fails(generate(engine, request(OVERFLOWING)))
        _, beside = await asyncio.gather(failing, generate(engine, neighbour))
        await assert_fails(generate(engine, request(OVERFLOWING)))  # Now from the cache.
        answers = [beside, *[await generate(engine, each) for each in (HEALTHY, *later)]]
    assert [answer.tokens for answer in answers] == expected
    assert answers[1].prompt.cached_tokens == 32


async def test_a_reply_fails_where_it_overflows(overflowing):
    outputs, job = [], replace(HEALTHY, logit_bias={LARGE: 100})
    async with running_engine(overflowing[0], **REAL) as engine:
        await assert_fails(engine.generate(job, outputs.append))
    assert [token for output in outputs for token in output.tokens] == [LARGE]


@pytest.mark.parametrize(
    "split",
    [{}, pytest.param({"kv_cache_distributed_size": 2}, marks=pytest.mark.slow)],
    ids=["whole", "context-parallel"],
)
async def test_a_handoff_carries_the_error_and_spares_the_prefix(overflowing, tmp_path, split):
    model, settings = overflowing[0], REAL | split
    async with (
        running_worker(model, "prefill", tmp_path, **settings) as prefill,
        running_worker(model, "decode", tmp_path, **settings) as first,
        running_worker(model, "decode", tmp_path, **REAL) as second,
    ):
        await assert_fails(send_request(first.card, request(OVERFLOWING), prefill.card))
        assert (prefill.engine.load().steps, first.engine.load().steps) == (1, 1)
        answer = await send_request(second.card, HEALTHY, prefill.card)
    assert (answer.prompt.transferred_tokens, answer.prompt.cached_tokens) == (32, 32)
    assert answer.tokens == await undisturbed(model, HEALTHY, **REAL)


async def test_the_disk_keeps_the_error_and_the_prefix_over_a_restart(overflowing, tmp_path):
    model, settings = overflowing[0], REAL | {"disk_cache_dir": tmp_path / "kv"}
    async with running_worker(model, "decode", tmp_path, **settings) as worker:
        await assert_fails(send_request(worker.card, request(OVERFLOWING)))
        await until(lambda: len(list(tmp_path.rglob("*.kv"))) == 3)
    async with running_worker(model, "decode", tmp_path, **settings) as worker:
        answer = await send_request(worker.card, HEALTHY)
        await assert_fails(send_request(worker.card, request(OVERFLOWING)))
    assert answer.prompt.restored_tokens == 32
    assert answer.tokens == await undisturbed(model, HEALTHY, **REAL)


async def test_over_http_the_error_names_a_flag_that_cures_it(overflowing, tmp_path):
    model, oracle = overflowing

    def cluster(name, **settings):
        roles = ("prefill", REAL | settings), ("decode", REAL | settings)
        return running_cluster(model, tmp_path / name, *roles, router={"disaggregation": "always"})

    async with cluster("default") as (http, *_):
        response = await http.post("/v1/completions", json={"prompt": OVERFLOWING})
        assert response.status_code == 500
        assert "--kv-cache-dtype bfloat16" in response.json()["error"]["message"]
    async with cluster("cured", kv_cache_dtype="bfloat16") as (http, *_):
        reply, record = await complete(http, OVERFLOWING, max_tokens=1, logprobs=5)
    assert record["tokens"]["transferred"] == 48
    expected = torch.tensor(logits_from(oracle, OVERFLOWING, [63])[0]).log_softmax(-1).topk(5)
    found = reply["choices"][0]["logprobs"]["top_logprobs"][0].values()
    np.testing.assert_allclose(max(found), expected.values[0], atol=0.03)


async def test_past_every_window_only_the_prompts_logprobs_fail(tmp_path):
    oracle = save_overflowing(tmp_path, family="mistral", sliding_window=9)
    job = request(OVERFLOWING, max_tokens=1)
    async with running_engine(tmp_path, **REAL) as engine:
        (token,) = (await generate(engine, job)).tokens
        await assert_fails(generate(engine, replace(job, scores_prompt=True, num_logprobs=0)))
    assert token == logits_from(oracle, OVERFLOWING, [63]).argmax()


async def test_another_kv_type_is_not_blamed(tmp_path):
    oracle = save_overflowing(tmp_path)
    oracle.model.embed_tokens.weight.data[LARGE] = torch.nan
    oracle.save_pretrained(tmp_path)
    async with running_engine(tmp_path, kv_cache_dtype="bfloat16", **REAL) as engine:
        with pytest.raises(EngineError, match=r"not finite; check the weights and --dtype$"):
            await generate(engine, request(OVERFLOWING))


@pytest.mark.parametrize(
    ("dtype", "kv_cache_dtype", "expected"),
    [
        ("auto", "auto", ("float32", "float16")),
        ("bfloat16", "auto", ("bfloat16", "bfloat16")),
        ("auto", "bfloat16", ("float32", "bfloat16")),
        ("float16", "float32", ("float16", "float32")),
    ],
)
async def test_the_kv_type_is_chosen_apart_from_the_weights(
    tiny_model, dtype, kv_cache_dtype, expected
):
    settings = REAL | {"dtype": dtype, "kv_cache_dtype": kv_cache_dtype}
    async with running_engine(tiny_model, **settings) as engine:
        assert (engine.card.fingerprint.quantization, engine.memory.layout.dtype) == expected
