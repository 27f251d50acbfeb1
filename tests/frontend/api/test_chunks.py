"""Streamed chunks are made from a template, which no text or model name may break."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from baton.frontend.api.openai.body import GenerationBody
from baton.frontend.api.openai.reply import ChatReply, CompletionReply
from baton.frontend.text.output.deltas import (
    DeltaExtras,
    OutputDelta,
    PositionLogprobs,
    TokenLogprob,
)


async def streamed(kind, model, texts):
    async def deltas():
        for text in texts:
            yield [OutputDelta(text)]
        yield [OutputDelta("", "length")]

    async def send(message):
        sent.append(message.get("body", b""))

    prepared = SimpleNamespace(request=SimpleNamespace(num_logprobs=None))
    generation = SimpleNamespace(version="v", id="id", choices=[prepared], deltas=deltas())
    sent, reply = [], kind(generation, GenerationBody(model=model, stream=True))
    await reply({"server_send": send}, asyncio.Event().wait, send)
    *events, _done, _ = b"".join(sent).decode("ascii").split("\n\n")
    return [json.loads(event.removeprefix("data: ")) for event in events]


@pytest.mark.parametrize("kind", [ChatReply, CompletionReply])
@given(model=st.text(min_size=1), texts=st.lists(st.text(min_size=1), max_size=4))
@example(model="?", texts=["?", '"?"', "\u2028\x85\x7f\n\n🙂\\"])
def test_each_text_comes_back_from_its_chunk(kind, model, texts):
    chunks = asyncio.run(streamed(kind, model, texts))
    is_chat = kind is ChatReply
    contents = [{"delta": {"content": text}} if is_chat else {"text": text} for text in texts]
    assert [chunk["choices"] for chunk in chunks[is_chat:-1]] == [
        [{"index": 0, "logprobs": None, "finish_reason": None} | content] for content in contents
    ]
    assert {chunk["model"] for chunk in chunks} == {model}


@given(model=st.text(min_size=1), texts=st.lists(st.text(min_size=1), max_size=4))
@example(model="?", texts=["?", '"?"', "\u2028🙂\\"])
def test_each_reasoning_delta_comes_back_from_its_chunk(model, texts):
    prepared = SimpleNamespace(request=SimpleNamespace(num_logprobs=None))
    reply = ChatReply(
        SimpleNamespace(version="v", id="id", choices=[prepared]), GenerationBody(model=model)
    )
    for n, text in enumerate(texts):
        chunk = json.loads(
            reply.delta_events(OutputDelta("", None, DeltaExtras(text), n % 2))[len("data: ") :]
        )
        (choice,), delta = chunk["choices"], {"reasoning_content": text, "reasoning": text}
        assert (chunk["model"], choice["index"], choice["delta"]) == (model, n % 2, delta)


async def test_the_loop_runs_while_many_logprobs_are_written():
    loop, loop_ran = asyncio.get_running_loop(), threading.Event()

    class Alternatives(list):
        def __iter__(self):
            loop.call_soon_threadsafe(loop_ran.set)
            assert loop_ran.wait(10)
            return super().__iter__()

    async def deltas():
        token = TokenLogprob(1, b"a", -1.0)
        yield [
            OutputDelta(
                "a",
                "length",
                DeltaExtras(logprobs=[PositionLogprobs(token, Alternatives([token]), 0)] * 1000),
            )
        ]

    async def send(message):
        sent.append(message.get("body"))

    prepared = SimpleNamespace(request=SimpleNamespace(num_logprobs=1))
    usage = SimpleNamespace(prompt=1, generated=1000, cached=0)
    sent, generation = (
        [],
        SimpleNamespace(
            version="v", id="id", choices=[prepared], deltas=deltas(), usage=lambda: usage
        ),
    )
    await ChatReply(generation, GenerationBody(model="m"))(
        {"type": "http"}, asyncio.Event().wait, send
    )
    assert len(json.loads(sent[-1])["choices"][0]["logprobs"]["content"]) == 1000
