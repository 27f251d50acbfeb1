"""A request that comes while its model has no worker."""

import asyncio

import pytest

from baton.frontend.cluster.catalog import Catalog
from support.in_process import random_prompt, running_frontend, running_worker, workers_in_state
from support.waiting import until
from support.worker_pool import alone, running_pool, stream

PROMPT = random_prompt(70)
BODY = {"model": "tiny", "prompt": "a", "messages": [{"role": "user", "content": "Q"}]}


@pytest.mark.parametrize("blow", ["kill", "drain"])
@pytest.mark.parametrize("successor", [{}, {"engine": "builtin"}], ids=["same", "other"])
async def test_it_waits_for_the_only_workers_successor(tiny_model, tmp_path, blow, successor):
    right = await alone(tiny_model, tmp_path, PROMPT, successor)
    async with running_pool(tiny_model, tmp_path) as pool:
        only = await pool.add()
        await (only.kill() if blow == "kill" else pool.http.post(f"/admin/workers/{only.id}/drain"))
        await workers_in_state(pool.http, "ready", 0)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        assert (await pool.latest())["outcome"] == "running"
        await pool.add(**successor)
        assert (await asked).answer == right.answer
        assert (await pool.latest())["attempts"] == 1


async def test_a_long_drain_does_not_use_up_its_time(tiny_model, tmp_path):
    async def is_refused_at_once():
        return "no decode worker now" in (await stream(pool.http, PROMPT)).error

    async with running_pool(tiny_model, tmp_path, failover_timeout=1) as pool:
        only = await pool.add(steps=1)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await pool.serving_at(1)
        await pool.http.post(f"/admin/workers/{only.id}/drain")
        await until(is_refused_at_once)
        only.allow_steps(None)
        await asked
        await workers_in_state(pool.http, "draining", 0)
        assert "none came" in (await stream(pool.http, PROMPT)).error


async def test_its_client_may_leave_meanwhile(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path) as pool:
        await (await pool.add()).kill()
        await workers_in_state(pool.http, "ready", 0)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        assert (await pool.latest())["outcome"] == "running"
        asked.cancel()
        await pool.latest(lambda record: record["outcome"] == "cancelled")


async def test_it_waits_for_workers_that_a_new_frontend_is_still_calling(
    tiny_model, tmp_path, monkeypatch
):
    loop, make, has_asked = asyncio.get_running_loop(), Catalog.expects_worker, asyncio.Event()
    load_tokenizer = Catalog.load_tokenizer

    def make_slowly(*given):
        asyncio.run_coroutine_threadsafe(has_asked.wait(), loop).result(60)
        return load_tokenizer(*given)

    monkeypatch.setattr(Catalog, "load_tokenizer", make_slowly)
    monkeypatch.setattr(Catalog, "expects_worker", lambda *given: has_asked.set() or make(*given))
    async with running_worker(tiny_model, "decode", tmp_path), running_frontend(tmp_path) as http:
        await workers_in_state(http, "connecting", 1)
        assert (await stream(http, PROMPT, model="tiny")).finish_reason == "length"


async def test_every_503_says_when_to_try_again(tiny_model, tmp_path):
    async def answers():
        replies = [await pool.http.get("/health")]
        for path in "v1/completions", "v1/messages":
            replies.append(await pool.http.post(path, json=BODY | {"max_tokens": 1}))
        return {(reply.status_code, reply.headers.get("retry-after")) for reply in replies}

    async with running_pool(tiny_model, tmp_path, failover_timeout=0.2) as pool:
        assert await answers() == {(503, "2")}
        await (await pool.add()).kill()
        await workers_in_state(pool.http, "ready", 0)
        assert await answers() == {(503, "2")}
        # By now the outage is older than the timeout, and nothing waits any more.
        assert "no decode worker now" in (await stream(pool.http, PROMPT)).error
