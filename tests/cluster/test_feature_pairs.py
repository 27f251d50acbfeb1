"""Pairwise tests: a seeded set of clusters in which every two features' values occur together."""

import asyncio
import json
import random
from contextlib import AsyncExitStack
from itertools import combinations

import jsonschema
import numpy as np
import pytest
import torch

from support.in_process import complete, needs_ucx, random_prompt
from support.inputs import ggufs
from support.inputs.quantized import quantize
from support.models import VOCAB_SIZE, save_model, save_tokenizer
from support.processes import refusal
from support.programs.servers import Etcd, Nats
from support.worker_pool import running_pool

SPLITS = {
    "whole": {},
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "context": {"kv_cache_distributed_size": 2},
}
FEATURES = {
    "format": ["safetensors", "int8", "gguf", "gptq", "awq", "bitsandbytes"],
    "kernels": ["native", "torch", "triton"],
    "transport": ["tcp", "ucx"],
    "discovery": ["file", "etcd"],
    "split": list(SPLITS),
    "api": ["chat/completions", "completions", "responses", "messages"],
    "output": ["text", "schema"],
    "failover": ["calm", "kill", "drain"],
}
REFUSED = {("int8", "torch"): "--quantization int8 needs the native kernels"}
SCHEMA = {"type": "integer", "minimum": 100, "maximum": 999}
# Few heads and a prompt of just over a block, since Triton's interpreter is slow.
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 48}
QUESTION = "Who has the baton?"


def pairs_of(case):
    return set(combinations(case, 2))


def covering_cases(seed=0):
    """Picks cases greedily, each by hill climbing from a random one, until all pairs occur."""
    rng, columns = random.Random(seed), list(FEATURES.values())
    left = {(a, b) for x, y in combinations(columns, 2) for a in x for b in y} - REFUSED.keys()

    def worth(case):
        """The number of new pairs in a case, divided by its estimated run time."""
        num_decode, num_ranks = 2 - ("calm" in case), 2 - ("whole" in case)
        cost = (2 + num_decode * num_ranks) * (2 if "triton" in case else 1)
        return len(pairs_of(case) & left) / cost * (not pairs_of(case) & REFUSED.keys())

    while left:
        best = tuple(map(rng.choice, columns))
        for _ in range(200):
            changes = zip(best, map(rng.choice, columns), strict=True)
            best = max(best, tuple(each[rng.random() < 0.3] for each in changes), key=worth)
        if worth(best):
            left -= pairs_of(best)
            # Starting ranks and interpreting Triton take seconds each.
            is_slow = "whole" not in best or "triton" in best
            marks = [needs_ucx] * ("ucx" in best) + [pytest.mark.slow] * is_slow
            yield pytest.param(*best, marks=marks)


def save(folder, form):
    """Returns the model's path, and the same model in transformers."""
    save_tokenizer(folder)
    if form == "gguf":
        oracle = save_model(folder, "llama", hidden_size=96, intermediate_size=128, **SHAPE)
        return ggufs.convert(oracle, folder / "a.gguf", ["Q4_0", "Q8_0"]), oracle
    if form in ("safetensors", "int8"):
        return folder, save_model(folder, "llama", hidden_size=96, **SHAPE)
    return folder, quantize(folder, form, **SHAPE)


def body_of(api, output):
    messages, shape = [{"role": "user", "content": QUESTION}], {"name": "a", "schema": SCHEMA}
    limit = 4
    openai = {"response_format": {"type": "json_schema", "json_schema": shape}}
    plain, shaped = {
        "chat/completions": ({"messages": messages, "max_tokens": limit}, openai),
        "completions": ({"prompt": 2 * QUESTION, "max_tokens": limit}, openai),
        "responses": (
            {"input": messages, "max_output_tokens": limit},
            {"text": {"format": {"type": "json_schema", **shape}}},
        ),
        "messages": (
            {"messages": messages, "max_tokens": limit},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ),
    }[api]
    return plain | (shaped if output == "schema" else {"ignore_eos": True}) | {"temperature": 0}


async def answer(http, api, body):
    """Sends a request. Returns the reply's text and the frontend's record."""
    response = await http.post(f"/v1/{api}", json=body)
    assert response.status_code == 200, response.text
    record = (await http.get(f"/admin/requests/{response.headers['x-request-id']}")).json()
    match response.json():
        case (
            {"choices": [{"message": {"content": text}} | {"text": text}]}
            | {"output": [{"content": [{"text": text}]}]}
            | {"content": [{"text": text}]}
        ):
            return text, record
    raise AssertionError(response.text)


async def assert_like(oracle, http, tolerance):
    """The bias picks the tokens, and is not in the logprobs. A wrong block moves those by 1."""
    prompt = random_prompt(17)
    reply, _ = await complete(http, prompt, max_tokens=2, logprobs=0, logit_bias={7: 100})
    with torch.no_grad():
        logits = oracle(torch.tensor([[*prompt, 7]])).logits[0, -2:, :VOCAB_SIZE]
    actual = reply["choices"][0]["logprobs"]["token_logprobs"]
    np.testing.assert_allclose(actual, logits.log_softmax(-1)[:, 7], atol=tolerance)


@pytest.fixture(scope="module")
def servers():
    with Etcd() as etcd, Nats() as nats:
        yield {"etcd_endpoints": [etcd.endpoint], "nats_server": [nats.url]}


@pytest.mark.parametrize(
    ("form", "kernels", "transport", "discovery", "split", "api", "output", "failover"),
    list(covering_cases()),
)
async def test_a_cluster_with_all_of_these_gives_the_same_reply_after_failover(
    tmp_path, servers, form, kernels, transport, discovery, split, api, output, failover
):
    model, oracle = save(tmp_path / "model", form)
    shared = {"discovery_backend": discovery} | servers
    shared |= {"nats_server": []} if discovery == "file" else {}
    own = {"engine": "builtin", "kernels": kernels, "kv_transport": transport}
    own |= {"quantization": "int8" if form == "int8" else "none", "kv_cache_tokens": 256}
    body, router = body_of(api, output), {"disaggregation": "always"}
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(
            running_pool(model, tmp_path, shared | own, router=router, **shared)
        )
        await pool.add("prefill")
        first = await pool.add(**SPLITS[split])
        await assert_like(oracle, pool.http, 0.02 if form == "safetensors" else 0.3)  # Quantized.
        text, record = await answer(pool.http, api, body)
        assert (record["transport"], record["fallback"]) == (transport, None)
        if output == "schema":
            jsonschema.validate(json.loads(text), SCHEMA)
        if failover != "calm":
            first.allow_steps(2)
            again = asyncio.create_task(answer(pool.http, api, body))
            await pool.latest(lambda r: r["id"] != record["id"] and r["tokens"]["generated"] == 2)
            await pool.add(**SPLITS[split])
            if failover == "kill":
                await first.kill()
            else:
                await pool.http.post(f"/admin/workers/{first.id}/drain")
            same, moved = await again
            first.allow_steps(None)
            await asyncio.wait([first.task])
            assert (same, moved["tokens"]["generated"]) == (text, record["tokens"]["generated"])
            cause = {"kill": "lost", "drain": "moved"}[failover]
            assert [(h["cause"], h["at_token"]) for h in moved["handovers"]] == [(cause, 2)]
        await pool.at_rest()


@pytest.mark.slow
@pytest.mark.parametrize(("pair", "message"), REFUSED.items())
def test_a_pair_that_cannot_work_is_refused_at_the_start(tiny_model, pair, message):
    flags = f"--quantization={pair[0]}", f"--kernels={pair[1]}", "--port=0"
    assert message in refusal("serve", tiny_model, *flags)
