"""What every `Engine` promises."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from baton.runtime.errors import RequestError
from support.adapters import running_adapter
from support.engines import generate, request, running_engine
from support.vllm import Vllm
from support.waiting import until

PROMPT = [*range(260, 300)]


@pytest.fixture(
    params=["builtin", "mock", "vllm", pytest.param("llamacpp", marks=pytest.mark.slow)]
)
def running(request, tiny_model, tmp_path):
    kind = request.param
    if kind == "llamacpp":
        llama, gguf = map(request.getfixturevalue, ("llama", "real_gguf"))

    @asynccontextmanager
    async def running():
        if kind == "llamacpp":
            async with running_adapter(kind, llama, gguf, tmp_path) as adapter:
                yield adapter.engine
        elif kind == "vllm":
            async with (
                Vllm(tiny_model) as server,
                running_adapter(kind, server, tiny_model, tmp_path) as adapter,
            ):
                yield adapter.engine
        else:
            async with running_engine(tiny_model, engine=kind) as engine:
                yield engine

    return running


async def outputs_of(engine, request):
    outputs = []
    await engine.generate(request, outputs.append)
    return outputs


async def test_a_reply_ends_at_its_limit_or_its_stop_token_and_can_be_continued(running):
    async with running() as engine:
        asked = request(PROMPT, max_tokens=6)
        outputs = await outputs_of(engine, asked)
        tokens = [token for output in outputs for token in output.tokens]
        assert len(tokens) == 6
        assert [output.finish_reason for output in outputs][-2:] == [None, "length"]
        assert [bool(output.prompt) for output in outputs] == [True] + [False] * (len(outputs) - 1)
        assert {output.request_id for output in outputs} == {asked.id}

        stopped = await outputs_of(engine, replace(asked, stop_token_ids=frozenset(tokens[3:4])))
        until_stop = tokens[: tokens.index(tokens[3]) + 1]
        assert [token for output in stopped for token in output.tokens] == until_stop
        assert stopped[-1].finish_reason == "stop"
        assert (await generate(engine, replace(asked, output=tokens[:2]))).tokens == tokens[2:]


async def test_a_repeated_prompt_is_found_in_the_cache(running):
    async with running() as engine:

        async def is_cached():
            return (await generate(engine, request(PROMPT, 1))).prompt.cached_tokens >= 32

        await until(is_cached)


async def test_it_reports_a_request_until_that_is_cancelled(running):
    async with running() as engine:
        asked, outputs = request(PROMPT, max_tokens=200), []
        task = asyncio.create_task(engine.generate(asked, outputs.append))
        await until(lambda: engine.load().streams == 1)
        assert engine.load().stream_tokens >= len(PROMPT)
        task.cancel()
        await asyncio.wait([task])
        assert not any(output.finish_reason for output in outputs)
        await until(lambda: engine.load().running == engine.load().used_blocks == 0)
        assert engine.timing().prefill_ms(0, 100) > 0


async def test_what_does_not_fit_is_refused(running):
    async with running() as engine:
        card = engine.card
        for wrong in request([]), request([card.vocab_size]), request([5], card.max_model_len):
            with pytest.raises(RequestError):
                await generate(engine, wrong)
