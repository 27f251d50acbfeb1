"""Choices, batches, logprobs and biases, on the real kernels and through a prefill worker."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

from baton.runtime.settings.router import RouterSettings
from support import models
from support.fakes.scripted_model import HELLO, scripted_cluster
from support.in_process import random_prompt
from support.worker_pool import running_pool

PROMPT = random_prompt(70)


@asynccontextmanager
async def real_pool(model, folder, **settings):
    workers = {"engine": "builtin", "dtype": "float32", "max_num_batched_tokens": 32} | settings
    async with running_pool(
        model, folder, workers, router=RouterSettings(disaggregation="always")
    ) as pool:
        pool.decode, pool.prefill = await pool.add(), await pool.add("prefill")
        yield pool
        await pool.at_rest()


@pytest.fixture
async def pool(tiny_model, tmp_path):
    async with real_pool(tiny_model, tmp_path) as pool:
        yield pool


async def post(pool, route="completions", **body):
    response = await pool.http.post(f"/v1/{route}", json={"seed": 1, "ignore_eos": True} | body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.split("\n") if line[:7] == "data: {"]


def oracle(model, tokens):
    with torch.no_grad():
        logits = LlamaForCausalLM.from_pretrained(model)(torch.tensor([tokens])).logits[0]
    return logits.log_softmax(-1)


@pytest.mark.parametrize("kernels", ["native", "torch"])
async def test_a_prompts_logprobs_are_those_of_transformers_cached_or_not(
    tiny_model, tmp_path, kernels
):
    right = oracle(tiny_model, PROMPT)
    async with real_pool(tiny_model, tmp_path, kernels=kernels) as pool:
        await post(pool, prompt=PROMPT)
        replies = await asyncio.gather(
            post(
                pool, prompt=[PROMPT, PROMPT[:1], PROMPT[:40]], echo=True, logprobs=1, max_tokens=0
            ),
            post(pool, prompt=PROMPT[::-1], max_tokens=30),
        )
    for choice, length in zip(replies[0]["choices"], [70, 1, 40], strict=True):
        scores = choice["logprobs"]
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        expected = [right[at, PROMPT[at + 1]].item() for at in range(length - 1)]
        assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        assert best == pytest.approx(right.max(-1).values[: length - 1].tolist(), abs=1e-4)
        assert choice["finish_reason"] == "length"
    assert (replies[0]["usage"]["total_tokens"], replies[0]["usage"]["prompt_tokens_details"]) == (
        111,
        {"cached_tokens": 0},
    )


async def test_an_echo_has_offsets_into_its_text(pool):
    (choice,) = (await post(pool, prompt="the naïve race", echo=True, logprobs=0, max_tokens=5))[
        "choices"
    ]
    scores, alone = choice["logprobs"], await post(pool, prompt="the naïve race", max_tokens=5)
    assert choice["text"] == "the naïve race" + alone["choices"][0]["text"]
    assert (scores["tokens"][0], scores["text_offset"][-5]) == ("<s>", len("the naïve race"))
    for token, offset in list(zip(scores["tokens"], scores["text_offset"], strict=True))[1:-5]:
        assert token.startswith("bytes:") or choice["text"][offset:].startswith(token)


async def test_logprobs_are_the_models_own_with_one_entry_for_each_token(pool, tiny_model):
    fields = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "top_k": 1, "max_tokens": 40}
    fields |= {"frequency_penalty": 2, "logit_bias": {"0": -100, "1": -100, "2": -100}}
    (choice,) = (await post(pool, "chat/completions", **fields))["choices"]
    entries = choice["logprobs"]["content"]
    assert len(entries) == 40
    assert (
        bytes(b for e in entries for b in e["bytes"]).decode(errors="replace")
        == choice["message"]["content"]
    )
    assert any(entry["token"].startswith("bytes:") for entry in entries)
    prompt = (await pool.http.post("/tokenize", json={"messages": HELLO})).json()["tokens"]
    right = oracle(tiny_model, prompt)[-1].topk(3).values.tolist()
    assert [each["logprob"] for each in entries[0]["top_logprobs"]] == pytest.approx(
        right, abs=1e-4
    )
    chunks = await post(pool, "chat/completions", stream=True, **fields)
    assert [
        e for c in chunks for e in (c["choices"][0]["logprobs"] or {}).get("content", ())
    ] == entries


@pytest.mark.parametrize(
    ("last", "text", "tokens"),
    [("!x", "ok ", "ok "), ("?", "ok END?", "ok END?"), ("", "ok END", "ok END")],
)
async def test_held_text_and_its_logprobs_are_released_together(
    tiny_model, tmp_path, last, text, tokens
):
    async with scripted_cluster(tiny_model, tmp_path, "plain") as scripted:
        scripted.says("ok E", "ND", last)
        choice = await scripted.chat(stop=["END!"], logprobs=True)
        assert (choice.message.content, choice.finish_reason) == (text, "stop")
        assert "".join(entry.token for entry in choice.logprobs.content) == tokens
        for part in (chunk.choices[0] for chunk in scripted.chunks):
            entries = part.logprobs.content if part.logprobs else []
            assert "".join(entry.token for entry in entries) == (part.delta.content or "")


async def test_three_choices_have_their_own_randomness_and_one_prompt(pool):
    fields = {"prompt": PROMPT, "n": 3, "max_tokens": 12}
    *chunks, last = await post(pool, stream=True, stream_options={"include_usage": True}, **fields)
    parts = [chunk["choices"][0] for chunk in chunks]
    texts = ["".join(part["text"] for part in parts if part["index"] == n) for n in range(3)]
    assert sorted(part["index"] for part in parts if part["finish_reason"]) == [0, 1, 2]
    assert len(set(texts)) == 3
    assert [choice["text"] for choice in (await post(pool, **fields))["choices"]] == texts
    assert (await post(pool, **fields | {"n": 1}))["choices"][0]["text"] == texts[0]
    usage = last["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (70, 36)
    assert (usage["prompt_tokens_details"]["cached_tokens"], pool.prefill.num_computed) == (0, 64)


async def test_a_batch_gives_what_its_prompts_give_alone(pool):
    for prompts in ["the race", "a baton"], [PROMPT, PROMPT[:9]]:
        alone = [(await post(pool, prompt=each, n=2))["choices"] for each in prompts]
        batch = (await post(pool, prompt=prompts, n=2))["choices"]
        assert [(c["index"], c["text"]) for c in batch] == list(
            enumerate(c["text"] for each in alone for c in each)
        )


async def test_choices_and_their_scores_outlive_a_worker(pool):
    fields = {
        "prompt": PROMPT,
        "n": 2,
        "echo": True,
        "logprobs": 2,
        "max_tokens": 20,
        "min_tokens": 20,
        "ignore_eos": False,
        "logit_bias": {"1": 50},
    }
    right = await post(pool, **fields)
    pool.decode.allow_steps(12)
    asked = asyncio.create_task(post(pool, **fields))
    await pool.latest(
        lambda record: record["outcome"] == "running" and record["tokens"]["generated"] > 3
    )
    await pool.add()
    await pool.decode.kill()
    again = await asked
    assert (again["choices"], again["usage"]) == (right["choices"], right["usage"])


async def test_a_client_that_leaves_cancels_every_choice(pool):
    body = {"prompt": PROMPT, "n": 4, "max_tokens": 900, "ignore_eos": True, "stream": True}
    async with pool.http.stream("POST", "/v1/completions", json=body):
        pass
    await pool.at_rest()
    assert {r["outcome"] for r in (await pool.http.get("/admin/requests")).json()["requests"]} == {
        "cancelled"
    }


async def test_biases_stop_tokens_and_min_tokens(pool):
    async def run(**fields):
        reply = await post(pool, prompt="a", ignore_eos=False, **fields)
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    letter = 3 + ord("Q") - ord("!")
    assert await run(logit_bias={letter: 100}, max_tokens=3) == ("QQQ", 3)
    assert await run(logit_bias={letter: 100}, stop_token_ids=[letter]) == ("", 1)
    assert await run(logit_bias={letter: 50, models.EOS: 100}, min_tokens=4) == ("QQQQ", 5)
    assert await run(logit_bias={letter: 100}, min_tokens=4, stop="Q") == ("QQQQ", 5)
    assert await run(logit_bias={2: 100}, max_tokens=2, skip_special_tokens=False) == (
        "<|end|>" * 2,
        2,
    )


async def test_the_models_own_defaults_apply_where_the_client_gives_none(model_copy, tmp_path):
    models.edit_json(model_copy / "generation_config.json", top_k=1, repetition_penalty=5.0)
    async with real_pool(model_copy, tmp_path) as pool:

        async def text(**fields):
            return (await post(pool, prompt=PROMPT, max_tokens=40, **fields))["choices"][0]["text"]

        assert (
            await text() == await text(seed=2) == await text(temperature=0, repetition_penalty=5.0)
        )
        assert await text(top_k=0) != await text() != await text(repetition_penalty=1.0)


async def test_tokens_are_those_of_transformers_and_come_back_as_text(pool, tiny_model):
    async def call(route, **body):
        return (await pool.http.post(route, json=body)).json()

    tokenizer, text = AutoTokenizer.from_pretrained(tiny_model), "naïve 🙂 " * 400
    assert (await call("/tokenize", prompt=text))["tokens"] == (tokens := tokenizer.encode(text))
    assert (await call("/detokenize", tokens=tokens))["prompt"] == f"<s>{text}"
    right = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert await call("/tokenize", messages=HELLO) == {
        "tokens": right,
        "count": len(right),
        "max_model_len": 1024,
    }
    assert (await call("/detokenize", tokens=[models.VOCAB_SIZE]))["error"]["param"] == "tokens"
