"""More requests than the workers can take."""

import asyncio

import pytest

from baton.runtime.settings.commands import RouterServiceSettings
from baton.runtime.settings.router import RouterSettings
from baton.wiring.router import serve_router
from support.in_process import random_prompt
from support.programs.servers import free_ports
from support.waiting import until
from support.worker_pool import running_pool, stream

TINY = {"kv_cache_tokens": 512, "max_model_len": 256, "max_num_seqs": 4}


async def test_ten_times_a_tiny_pool_is_served_or_refused_and_then_all_is_well(
    tiny_model, tmp_path
):
    prompts = [random_prompt(100, seed=n) for n in range(40)]
    policy = RouterSettings(max_queued=8, disaggregation="always")
    async with running_pool(tiny_model, tmp_path / "alone") as pool:
        await pool.add()
        right = [(await stream(pool.http, prompt)).answer for prompt in prompts]

    async with running_pool(tiny_model, tmp_path, TINY, router=policy) as pool:
        decode, _ = await pool.add(steps=0), await pool.add("prefill")
        asked = [asyncio.create_task(stream(pool.http, prompt)) for prompt in prompts]
        # No step has run, so the refusals have waited for nothing.
        await until(lambda: sum(task.done() for task in asked) >= len(prompts) - 4 - 8)
        decode.allow_steps(None)
        answers = [each.answer for each in await asyncio.gather(*asked)]
        refused = [n for n, answer in enumerate(answers) if answer != right[n]]
        assert all("overloaded" in answers[n][-1] for n in refused)
        assert len(prompts) - len(refused) >= 8
        metrics = (await pool.http.get("/metrics")).text
        assert f'outcome="refused"}} {len(refused)}.0' in metrics

        await pool.at_rest()
        for n in refused[:3]:
            assert (await stream(pool.http, prompts[n])).answer == right[n]
            await pool.at_rest()


@pytest.mark.parametrize("is_standalone", [False, True])
async def test_a_refusal_is_a_429_that_says_when_to_try_again(
    tiny_model, tmp_path, is_standalone, overrides, caplog
):
    caplog.set_level("INFO", "baton.router.subscriber")
    overrides.set("baton.router.remote._PLAN_TIMEOUT_S", 60)  # Routing locally would admit it.
    policy, (port,) = RouterSettings(max_queued=0), free_ports(1)
    own = {"router_endpoint": f"127.0.0.1:{port}"} if is_standalone else {"router": policy}
    async with (
        serve_router(RouterServiceSettings(discovery_dir=tmp_path, rpc_port=port, router=policy)),
        running_pool(tiny_model, tmp_path, {"max_num_seqs": 1}, **own) as pool,
    ):
        await pool.add(steps=1)
        await until(lambda: "baton.router.subscriber" in {each.name for each in caplog.records})
        asked = asyncio.create_task(stream(pool.http, "a", max_tokens=1000))
        await pool.serving_at(1)
        response = await pool.http.post("/v1/completions", json={"prompt": "b", "stream": True})
        assert (response.status_code, response.json()["error"]["code"]) == (429, "overloaded")
        assert 1 <= int(response.headers["retry-after"]) <= 60
        assert (await pool.http.post("/admin/route", json={"prompt": "b"})).status_code == 200
        asked.cancel()


async def test_a_flood_is_refused_untokenized_and_counted_but_an_urgent_request_is_judged(
    tiny_model, tmp_path, overrides
):
    for name, value in {"_MEMORY_MS": 1e12, "_FORGOTTEN_MS": 1e12, "_ALWAYS_JUDGED": 0.1}.items():
        overrides.set(f"baton.frontend.dispatch.shedding.{name}", value)
    policy = RouterSettings(max_queued=0)
    async with running_pool(tiny_model, tmp_path, {"max_num_seqs": 1}, router=policy) as pool:
        await pool.add(steps=1)
        asked = asyncio.create_task(stream(pool.http, "a", max_tokens=1000))
        await pool.serving_at(1)
        for fields in [{}] * 3 + [{"priority": -1}]:
            response = await pool.http.post("/v1/completions", json={"prompt": "bcd"} | fields)
            assert (response.status_code, response.json()["error"]["code"]) == (429, "overloaded")
            assert int(response.headers["retry-after"]) >= 1
        records = (await pool.http.get("/admin/requests")).json()["requests"][::-1][1:]
        assert [each["outcome"] for each in records] == ["refused"] * 4
        assert [each["tokens"]["prompt"] > 0 for each in records] == [1, 0, 0, 1]
        asked.cancel()


async def test_a_lower_priority_number_is_served_first(tiny_model, tmp_path):
    async def send(priority):
        await stream(pool.http, random_prompt(20, seed=priority), priority=priority)
        order.append(priority)

    order, asked = [], []
    async with running_pool(tiny_model, tmp_path, {"max_num_seqs": 1}) as pool:
        only = await pool.add(steps=0, mock_speedup=5)
        for priority in 9, 2, 0, -3, 1:
            asked.append(asyncio.create_task(send(priority)))
            await until(lambda: only.engine.load().streams == len(asked))
        only.allow_steps(None)
        await asyncio.gather(*asked)
    assert order == [9, -3, 0, 1, 2]
