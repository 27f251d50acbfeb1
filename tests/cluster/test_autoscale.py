"""`baton autoscale` on live mock workers."""

import asyncio
import re
from itertools import count

import httpx
import pytest

from baton.cli.admin_client import AdminClient
from baton.planner.autoscale.controller import AutoscaleController
from baton.runtime.errors import Unavailable
from baton.runtime.settings.commands import AdminClientSettings, AutoscaleSettings
from baton.runtime.tasks import in_background
from support.in_process import random_prompt, running_frontend, workers_in_state
from support.processes import refusal, started
from support.waiting import until
from support.worker_pool import running_pool, stream

# A step takes 64 ms, and a prompt of 200 tokens twice that.
SLOW = {"mock_speedup": 0.1, "max_num_seqs": 2, "max_num_batched_tokens": 64}
ALWAYS = {"router": {"disaggregation": "always", "admission": "patient"}}


async def roles(http):
    return sorted(each["role"][0] for each in (await http.get("/admin/cluster")).json()["workers"])


@pytest.mark.slow
async def test_a_shift_in_traffic_moves_roles_and_no_client_sees_it(tiny_model, tmp_path):
    seeds, answers, shape = count(), [], {}
    async with running_pool(tiny_model, tmp_path, SLOW, **ALWAYS) as pool:
        for role in "prefill", "prefill", "decode", "decode":
            await pool.add(role)

        async def client():
            while True:
                length, limit = shape["prompt"], shape["reply"]
                streamed = await stream(
                    pool.http, random_prompt(length, next(seeds)), max_tokens=limit
                )
                answers.append(
                    (
                        streamed.error,
                        streamed.usage and streamed.usage["completion_tokens"] == limit,
                    )
                )

        async def becomes(expected):
            return "".join(await roles(pool.http)) == expected or await asyncio.sleep(0.1)

        flags = "--url", pool.http.base_url, "--autoscale-window=2", "--metrics-port=0"
        with started("autoscale", *flags) as process:
            shape.update(prompt=20, reply=40)
            async with in_background(*(client() for _ in range(6))):
                await until(lambda: becomes("dddp"))
                shape.update(prompt=240, reply=1)
                await until(lambda: becomes("ddpp"))
                num_before = len(answers)
                await until(lambda: len(answers) > num_before + 6)
                async with httpx.AsyncClient() as http:
                    metrics = await http.get(
                        re.search(r"http://\S+/metrics", log := process.log)[0]
                    )
    assert set(answers) == {(None, True)}
    assert re.search(r"switched w-\w+ to prefill.* because .* prompts a second take", log)
    assert float(re.search(r"(?m)^baton_autoscale_wanted_workers\S+ (.*)", metrics.text)[1]) >= 2


def wanted(controller):
    total, *_ = controller.collect()
    return [sample.value for sample in total.samples]


async def test_one_autoscaler_acts_and_holds_still_when_it_cannot_see(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path) as pool, running_frontend(tmp_path) as other:
        for _ in range(3):
            await pool.add("decode")
        await workers_in_state(other, "ready", 3)
        admin = AdminClient(AdminClientSettings(url=str(pool.http.base_url)))
        other_admin = AdminClient(AdminClientSettings(url=str(other.base_url)))
        dry = AutoscaleController(admin, AutoscaleSettings(min_prefill=2, dry_run=True), "dry")
        first = AutoscaleController(admin, AutoscaleSettings(min_prefill=1), "first")
        second = AutoscaleController(other_admin, AutoscaleSettings(min_prefill=2), "second")
        for now_ms in 0, 10_000:
            for controller in dry, first, second:
                await asyncio.to_thread(controller.poll, now_ms)
        assert await roles(pool.http) == ["d", "d", "p"]
        assert [wanted(each) for each in (dry, first, second)] == [[], [2], []]
        assert [each.reason for each in second.decisions.values()] == [
            "the autoscaler first is in charge"
        ]
        assert [len(each.switches) for each in dry.decisions.values()] == [1]

        class Stale:
            send = admin.send

            def get(self, path):
                answer = admin.get(path)
                for worker in answer.get("workers", [])[:1]:
                    worker["report_age_ms"] = 60_000
                return answer

        first.admin, first.settings = Stale(), AutoscaleSettings(min_prefill=2)
        await asyncio.to_thread(first.poll, 20_000)
        assert (wanted(first), await roles(pool.http)) == ([], ["d", "d", "p"])
        assert ["stale" in each.reason for each in first.decisions.values()] == [True]
    with pytest.raises(Unavailable):
        await asyncio.to_thread(dry.poll, 20_000)
    assert not dry.decisions


class Shown:
    """A frontend's /admin API that can misreport workers' states, and the router as down."""

    def __init__(self, admin, **states):
        self._admin, self._states, self.send = admin, states, admin.send

    def get(self, path):
        if path == "router":
            raise Unavailable("the router is away")
        answer = self._admin.get(path)
        for worker in answer["workers"]:
            worker["state"] = self._states.get(worker["role"], worker["state"])
        return answer


@pytest.mark.parametrize(("state", "expected"), [("connecting", "dpp"), ("stuck", "ddp")])
async def test_a_lost_decode_pool_is_refilled_and_one_that_joins_is_awaited(
    tiny_model, tmp_path, state, expected
):
    async with running_pool(tiny_model, tmp_path) as pool:
        for role in "decode", "prefill", "prefill":
            await pool.add(role)
        admin = AdminClient(AdminClientSettings(url=str(pool.http.base_url)))
        controller = AutoscaleController(Shown(admin, decode=state), AutoscaleSettings(), "only")
        await asyncio.to_thread(controller.poll, 0)
        assert ("".join(await roles(pool.http)), wanted(controller)) == (expected, [])


@pytest.mark.parametrize("is_given_up", [False, True])
async def test_another_autoscaler_takes_over_when_the_lease_ends(
    tiny_model, tmp_path, monkeypatch, is_given_up
):
    monkeypatch.setattr("baton.planner.autoscale.controller.LEASE_S", 60.0 if is_given_up else 1.0)
    async with running_pool(tiny_model, tmp_path) as pool:
        for _ in range(2):
            await pool.add("decode")
        admin = AdminClient(AdminClientSettings(url=str(pool.http.base_url)))
        first = AutoscaleController(admin, AutoscaleSettings(min_prefill=0), "first")
        await asyncio.to_thread(first.poll, 0)
        if is_given_up:
            await asyncio.to_thread(first.close)
        second = AutoscaleController(admin, AutoscaleSettings(min_prefill=1), "second")

        async def has_acted():
            await asyncio.to_thread(second.poll, 0)
            return await roles(pool.http) == ["d", "p"]

        await until(has_acted, patience_s=30)


async def test_a_wrong_key_or_target_is_one_line(tmp_path):
    async with running_frontend(tmp_path, admin_key="key") as http:
        flags = "autoscale", "--url", http.base_url, "--metrics-port=0", "--log-level=error"
        assert "--admin-key" in await asyncio.to_thread(refusal, *flags)
        assert "--ttft-ms is '0'" in await asyncio.to_thread(refusal, *flags, "--ttft-ms=0")
