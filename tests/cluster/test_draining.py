"""Draining a worker and changing its role: requests move with their KV."""

import asyncio

import pytest

from baton.runtime.settings.router import RouterSettings
from support.fakes.gated_transport import GatedTransport
from support.in_process import TRANSPORTS, random_prompt, running_frontend, workers_in_state
from support.waiting import until
from support.worker_pool import alone, running_pool, stream

PROMPT = random_prompt(300)
ALWAYS = RouterSettings(disaggregation="always")
SLOW = {"mock_speedup": 0.05}  # So that a reply outlasts whatever the test does meanwhile.
LONG = {"max_tokens": 400}


async def drain(pool, worker):
    response = await pool.http.post(f"/admin/workers/{worker.id}/drain")
    assert response.status_code == 202, response.text


async def give_role(pool, worker, role):
    return await pool.http.put(f"/admin/workers/{worker.id}/role", json={"role": role})


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_drain_moves_a_reply_with_its_kv(tiny_model, tmp_path, transport):
    real = {"engine": "builtin", "kv_transport": transport}
    right = await alone(tiny_model, tmp_path, PROMPT, real)
    async with running_pool(tiny_model, tmp_path, real) as pool:
        new = await pool.add("prefill")
        await pool.http.patch("/admin/router", json={"disaggregation": "never"})
        old = await pool.add(steps=2 + 24)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await pool.serving_at(25)
        await give_role(pool, new, "decode")
        await drain(pool, old)
        assert (await asked).answer == right.answer
        (handover,) = (await pool.latest())["handovers"]
        assert (handover["cause"], handover["target"]) == ("moved", new.id)
        # Of 325 tokens, 320 fill blocks. The last one's KV was never computed.
        assert (handover["recomputed_tokens"], new.num_computed) == (4, 4 + 15)
        await old.task
        await pool.at_rest()


async def test_the_last_decode_worker_finishes_its_replies_before_it_goes(tiny_model, tmp_path):
    right = await alone(tiny_model, tmp_path, PROMPT)
    async with running_pool(tiny_model, tmp_path, failover_timeout=0.1) as pool:
        only = await pool.add(steps=10)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await pool.serving_at(5)
        await drain(pool, only)
        assert (await pool.http.get("/health")).status_code == 503
        assert "no decode worker" in (await stream(pool.http, PROMPT)).error
        only.allow_steps(None)
        assert (await asked).answer == right.answer
        await only.task


async def test_replies_move_as_soon_as_a_replacement_comes(tiny_model, tmp_path):
    right = await alone(tiny_model, tmp_path, PROMPT, **LONG)
    async with running_pool(tiny_model, tmp_path) as pool:
        old = await pool.add(**SLOW)
        asked = asyncio.create_task(stream(pool.http, PROMPT, **LONG))
        await pool.serving_at(1)
        await drain(pool, old)
        await pool.add()
        assert (await asked).answer == right.answer
        (handover,) = (await pool.latest())["handovers"]
        assert handover["recomputed_tokens"] < 16
        await old.task


async def test_blocks_stay_pinned_until_they_have_been_fetched(tiny_model, tmp_path):
    right = await alone(tiny_model, tmp_path, PROMPT, **LONG)
    async with running_pool(tiny_model, tmp_path) as pool:
        old = await pool.add(**SLOW)
        asked = asyncio.create_task(stream(pool.http, PROMPT, **LONG))
        await pool.serving_at(1)
        new = await pool.add(steps=0)
        await drain(pool, old)
        await until(lambda: len(new.engine.cached_hashes()) >= 18)
        load = old.engine.load()
        assert (load.running, load.used_blocks >= 19, old.task.done()) == (0, True, False)
        new.allow_steps(None)
        assert (await asked).answer == right.answer
        await old.task


@pytest.mark.parametrize("victim", ["source", "target"])
async def test_a_death_in_the_middle_of_a_move(tiny_model, tmp_path, victim):
    right = await alone(tiny_model, tmp_path, PROMPT, **LONG)
    async with running_pool(tiny_model, tmp_path) as pool:
        source = await pool.add(**SLOW)
        asked = asyncio.create_task(stream(pool.http, PROMPT, **LONG))
        await pool.serving_at(1)
        target = await pool.add()
        gate = GatedTransport.install(target.worker, is_open=False)
        await drain(pool, source)
        await until(lambda: gate.reads)
        await {"source": source, "target": target}[victim].kill()
        gate.open()
        await pool.add()
        assert (await asked).answer == right.answer
        was_recomputed = (await pool.latest())["handovers"][-1]["recomputed_tokens"] >= 16
        assert was_recomputed == (victim == "source")
        await pool.at_rest()


async def test_a_drain_in_the_middle_of_a_transfer(tiny_model, tmp_path):
    right = await alone(tiny_model, tmp_path, PROMPT)
    async with running_pool(tiny_model, tmp_path, router=ALWAYS) as pool:
        prefill, old = await pool.add("prefill"), await pool.add()
        gate = GatedTransport.install(old.worker, is_open=False)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await until(lambda: gate.reads)
        new = await pool.add()
        await drain(pool, old)
        assert (await asked).answer == right.answer
        assert prefill.num_computed + new.num_computed == 300 + 39
        gate.open()
        await old.task
        await pool.at_rest()


async def test_a_draining_prefill_worker_finishes_its_kv_transfers(tiny_model, tmp_path):
    right = await alone(tiny_model, tmp_path, PROMPT)
    async with running_pool(tiny_model, tmp_path, router=ALWAYS) as pool:
        decode, prefill = await pool.add(), await pool.add("prefill", steps=1)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await until(lambda: decode.engine.cached_hashes())
        await drain(pool, prefill)
        prefill.allow_steps(None)
        assert (await asked).answer == right.answer
        assert (prefill.num_computed, (await pool.latest())["fallback"]) == (288, None)
        await prefill.task
        assert (await pool.http.get("/health")).json()["status"] == "healthy"


async def test_a_drain_waits_for_every_frontend_but_not_for_ever(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path) as pool, running_frontend(tmp_path) as second:
        old = await pool.add(drain_timeout=0.5, **SLOW)
        await workers_in_state(second, "ready", 1)
        right = await alone(tiny_model, tmp_path, PROMPT, **LONG)
        asked = asyncio.create_task(stream(second, PROMPT, **LONG))
        await until(lambda: old.num_computed > 300)
        await drain(pool, old)
        await workers_in_state(second, "draining", 1)
        await old.task
        await pool.add()
        assert (await asked).answer == right.answer


async def test_two_workers_swap_roles_under_a_reply_and_keep_their_caches(tiny_model, tmp_path):
    right = await alone(tiny_model, tmp_path, PROMPT, **LONG)
    async with running_pool(tiny_model, tmp_path, router=ALWAYS) as pool:
        one, two = await pool.add(**SLOW), await pool.add("prefill")
        asked = asyncio.create_task(stream(pool.http, PROMPT, **LONG))
        await pool.serving_at(2)
        refused = await give_role(pool, one, "prefill")
        assert (refused.status_code, "last decode worker" in refused.text) == (409, True)
        assert (await give_role(pool, two, "decode")).json()["role"] == "decode"
        assert (await give_role(pool, one, "prefill")).json()["role"] == "prefill"
        assert (await asked).answer == right.answer
        record = await pool.latest()
        assert (record["decode_worker"], record["prefill_worker"]) == (two.id, two.id)
        await pool.at_rest()

        assert len(one.engine.cached_hashes()) >= 18
        await stream(pool.http, PROMPT + random_prompt(100, seed=1), max_tokens=1)
        record = await pool.latest()
        assert (record["decode_worker"], record["prefill_worker"]) == (two.id, one.id)
        assert record["tokens"]["cached"] == 288
        async with running_frontend(tmp_path) as late:
            roles = {w["id"]: w["role"] for w in await workers_in_state(late, "ready", 2)}
            assert roles == {one.id: "prefill", two.id: "decode"}


async def test_invalid_drain_and_role_requests_are_refused(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path) as pool:
        only = await pool.add()
        assert (await pool.http.post("/admin/workers/w-0/drain")).status_code == 404
        assert (await give_role(pool, only, "boss")).json()["error"]["param"] == "role"
        assert (await give_role(pool, only, "decode")).status_code == 200


async def test_a_worker_that_dies_while_it_drains_is_not_called_drained(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path, failover_timeout=0) as pool:
        busy = await pool.add(steps=3)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await pool.serving_at(1)
        await drain(pool, busy)
        await busy.kill()
        assert (await asked).error
        await pool.await_state(busy, "unreachable")


async def test_one_death_after_a_move_does_not_mark_the_request_as_crashing_workers(
    tiny_model, tmp_path
):
    async with running_pool(tiny_model, tmp_path, failover_timeout=1) as pool:
        workers = await asyncio.gather(*(pool.add(steps=0) for _ in range(3)))
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        source = await until(lambda: next((w for w in workers if w.engine.load().running), None))
        workers.remove(source)
        await drain(pool, source)
        target = await until(lambda: next((w for w in workers if w.engine.load().running), None))
        await pool.http.get("/live")
        await target.kill()
        for each in workers:
            each.allow_steps(None)
        assert (await asked).error is None


@pytest.mark.parametrize(("blow", "length"), [("drain", 400), ("kill", 512 - 300)])
async def test_a_worker_with_a_shorter_context_is_the_last_resort(
    tiny_model, tmp_path, blow, length
):
    right = await alone(tiny_model, tmp_path, PROMPT, max_tokens=length)
    async with running_pool(tiny_model, tmp_path) as pool:
        long = await pool.add(steps=10)
        asked = asyncio.create_task(stream(pool.http, PROMPT, **LONG))
        await pool.serving_at(5)
        await pool.add(max_model_len=512)
        await (drain(pool, long) if blow == "drain" else long.kill())
        long.allow_steps(None)
        assert (await asked).answer == right.answer
