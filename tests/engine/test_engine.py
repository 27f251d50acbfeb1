import asyncio
from dataclasses import replace

import pytest

from baton.engine.calibration import calibration_steps
from baton.engine.loading.loader import load_engine
from baton.engine.mock import MockBackend
from baton.runtime.errors import ContextLengthExceeded, EngineError, RankLost, RequestError
from support import models
from support.in_process import (
    generate,
    random_prompt,
    request,
    running_engine,
    settings_for,
    undisturbed,
)
from support.waiting import until

KINDS = [{"engine": "mock"}, {"engine": "builtin"}, {"engine": "builtin", "kernels": "torch"}]


@pytest.fixture(params=KINDS, ids=["mock", "native", "torch"])
def kind(request):
    return request.param


async def test_a_stop_token_ends_the_reply(tiny_model, kind):
    async with running_engine(tiny_model, **kind) as engine:
        wanted = request(random_prompt(20), max_tokens=12)
        tokens, outputs = (await generate(engine, wanted)).tokens, []
        await engine.generate(
            replace(wanted, stop_token_ids=frozenset([tokens[5]])), outputs.append
        )
        assert [token for o in outputs for token in o.tokens] == tokens[
            : tokens.index(tokens[5]) + 1
        ]
        assert outputs[-1].finish_reason == "stop"


async def test_a_cancelled_request_frees_its_blocks_within_a_step(tiny_model, kind):
    async with running_engine(tiny_model, **kind) as engine:
        outputs = []
        task = asyncio.create_task(engine.generate(request([5] * 40, 900), outputs.append))
        await until(lambda: outputs)
        task.cancel()
        await asyncio.wait([task])
        steps = engine.load().steps
        await until(lambda: engine.load().used_blocks == 0)
        assert engine.load().running == 0
        assert engine.load().steps <= steps + 1


async def test_a_request_can_fill_the_whole_pool(tiny_model, kind):
    async with running_engine(tiny_model, kv_cache_tokens=64, **kind) as engine:
        assert len((await generate(engine, request(random_prompt(50), 14))).tokens) == 14
        with pytest.raises(ContextLengthExceeded):
            await generate(engine, request(random_prompt(50), 15))
        with pytest.raises(RequestError, match="token id 331"):
            await generate(engine, request([331]))


async def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(tiny_model, monkeypatch):
    async with running_engine(tiny_model) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(MockBackend, "run", lambda *_: 1 / 0)
            with pytest.raises(EngineError, match="division by zero"):
                await generate(engine, request(random_prompt(40)))
        assert len((await generate(engine, request(random_prompt(40)))).tokens) == 8
        assert engine.load().used_blocks == 0


def test_a_step_that_leaves_the_gpu_unusable_ends_the_worker(tiny_model, monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access")

    backend = load_engine(settings_for(tiny_model, engine="builtin"), lambda _: None).backend
    (step, *_), backend.synchronize = calibration_steps(backend.memory, 64), lambda: None
    monkeypatch.setattr("baton.engine.model_backend.start_sampling", fail)
    with pytest.raises(RuntimeError):
        backend.run(step)
    backend.synchronize = fail
    with pytest.raises(RankLost, match="the GPU has failed: an illegal"):
        backend.run(step)


@pytest.mark.parametrize("offset", [0, -1], ids=["first byte", "last byte"])
async def test_a_damaged_block_changes_the_mocks_text(tiny_model, offset):
    wanted = request(random_prompt(40))
    async with running_engine(tiny_model) as engine:
        right = (await generate(engine, wanted)).tokens
        engine.memory.bytes[: engine.memory.layout.block_bytes][offset] ^= 1
        assert (await generate(engine, wanted)).tokens != right


async def test_ids_past_the_tokenizers_are_never_sampled(model_copy):
    models.save_llama(model_copy, vocab_size=1000)
    wanted = request([999, 5], max_tokens=50, temperature=2, repetition_penalty=1.1)
    assert max(await undisturbed(model_copy, wanted, engine="builtin")) < models.VOCAB_SIZE
