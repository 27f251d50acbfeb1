"""A client that leaves costs at most one more step, wherever its request had got to."""

import asyncio
import json
import threading
from contextlib import closing

import pytest

from baton.engine.mock import MockBackend
from baton.runtime.settings.router import RouterSettings
from support.fakes.gated_transport import GatedTransport
from support.fault_checks import assert_no_leaks, text_of, undisturbed_texts
from support.in_process import at_rest, complete, random_prompt, running_cluster
from support.waiting import until

ALWAYS = RouterSettings(disaggregation="always")


class Steps:
    """Lets the test decide how many steps the workers may begin."""

    def __init__(self, monkeypatch):
        self.begun, self._allowed = 0, threading.Semaphore(0)
        run = MockBackend.run

        def gated(backend, step):
            self.begun += 1
            assert self._allowed.acquire(timeout=60)
            return run(backend, step)

        monkeypatch.setattr(MockBackend, "run", gated)

    def allow_steps(self, count=10_000):
        self._allowed.release(count)


async def connect(http, prompt, stream):
    """Send a request, and give what hangs up."""
    body = json.dumps({"prompt": prompt, "max_tokens": 500, "ignore_eos": True, "stream": stream})
    _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return closing(writer)


def in_hand(*workers):
    return sum(w.engine.load().running + w.engine.load().waiting for w in workers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stage", "steps_first"), [("prefill", 1), ("transfer", 3), ("decode", 3 + 5)]
)
async def test_a_running_request(tiny_model, tmp_path, monkeypatch, stream, stage, steps_first):
    steps, chunked = Steps(monkeypatch), {"max_num_batched_tokens": 32}
    cluster = running_cluster(tiny_model, tmp_path, "decode", ("prefill", chunked), router=ALWAYS)
    async with cluster as (http, decode, prefill), assert_no_leaks(http, decode, prefill):
        gate = GatedTransport.install(decode, is_open=stage != "transfer")
        with await connect(http, random_prompt(100), stream):
            steps.allow_steps(steps_first)
            await until(lambda: steps.begun == steps_first + (stage != "transfer") and gate.reads)
        await until(lambda: in_hand(decode, prefill) == 0)
        begun = steps.begun
        steps.allow_steps()
        gate.open()
        await at_rest(decode, prefill)
        assert steps.begun == begun
        assert 'outcome="cancelled"} 1.0' in (await http.get("/metrics")).text
        reply, _ = await complete(http, random_prompt(100))  # From what the first left in caches.
    assert [text_of(reply)] == await undisturbed_texts(tiny_model, [random_prompt(100)])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued_at", ["decode", "prefill"])
async def test_a_queued_request(tiny_model, tmp_path, monkeypatch, stream, queued_at):
    steps = Steps(monkeypatch)
    workers = [
        (role, {"max_num_seqs": 1 if role == queued_at else 8}) for role in ("decode", "prefill")
    ]
    cluster = running_cluster(tiny_model, tmp_path, *workers, router=ALWAYS)
    async with cluster as (http, *both), assert_no_leaks(http, *both):
        queue = both[queued_at == "prefill"].engine
        ahead = asyncio.create_task(complete(http, random_prompt(40)))
        await until(lambda: steps.begun)
        with await connect(http, random_prompt(100, seed=1), stream):
            await until(lambda: queue.load().waiting == 1)
        await until(lambda: queue.load().waiting == 0)
        steps.allow_steps()
        reply, _ = await ahead
        await at_rest(*both)
        assert steps.begun == 1 + 8
    assert [text_of(reply)] == await undisturbed_texts(tiny_model, [random_prompt(40)])
