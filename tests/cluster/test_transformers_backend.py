"""A model with no family, served with no flag: disaggregated, cached, and across a kill."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from baton.runtime.settings.router import RouterSettings
from support.in_process import complete, random_prompt
from support.models import VOCAB_SIZE, save_tokenizer
from support.worker_pool import running_pool, stream

PROMPT = random_prompt(70)
WORKERS = {"engine": "builtin", "dtype": "float32"}


def save_gemma2(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}
    config = Gemma2Config(vocab_size=VOCAB_SIZE, sliding_window=20, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def greedy_logprobs(oracle, count):
    tokens, logprobs = list(PROMPT), []
    with torch.no_grad():
        for _ in range(count):
            scores = oracle(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
            tokens.append(int(scores.argmax()))
            logprobs.append(float(scores.max()))
    return logprobs


@pytest.mark.slow
async def test_it_is_disaggregated_cached_and_survives_a_kill(tmp_path):
    expected = greedy_logprobs(save_gemma2(model := tmp_path / "model"), 8)
    always = RouterSettings(disaggregation="always")
    async with running_pool(model, tmp_path, WORKERS, router=always) as pool:
        await pool.add("prefill")
        first = await pool.add()
        workers = (await pool.http.get("/admin/cluster")).json()["workers"]
        assert [each["kernels"] for each in workers] == ["transformers"] * 2

        for source in "transferred", "cached":
            reply, record = await complete(pool.http, PROMPT, logprobs=0)
            assert record["tokens"][source] == 64
            logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
            np.testing.assert_allclose(logprobs, expected, atol=1e-4)

        undisturbed = await stream(pool.http, PROMPT, temperature=2)
        first.allow_steps(10)
        asked = asyncio.create_task(stream(pool.http, PROMPT, temperature=2))
        await pool.latest(lambda record: record["tokens"]["generated"] == 10)
        await pool.add()
        await first.kill()
        assert (await asked).answer == undisturbed.answer
        assert [each["at_token"] for each in (await pool.latest())["handovers"]] == [10]
        await pool.at_rest()
