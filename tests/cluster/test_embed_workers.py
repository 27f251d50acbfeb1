"""Embed workers that die, freeze, drain or fill up, and clients that leave."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import numpy as np
import psutil
import pytest

from baton.runtime.drain import Drain
from baton.runtime.settings.commands import FrontendSettings, WorkerSettings
from baton.runtime.settings.router import RouterSettings
from baton.task_worker.encoders.bert import Bert
from baton.wiring.frontend import prepare_frontend
from baton.wiring.worker import prepare_worker
from support.fakes.otlp_collector import collecting
from support.inputs.encoders import TEXTS, save_encoder
from support.processes import started
from support.waiting import until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("models") / "embedder")


class Gate:
    """While this gate is closed, it blocks the steps of all workers in this process."""

    def __init__(self):
        self.opened, self.num_inputs = threading.Event(), 0


@pytest.fixture
def gate(monkeypatch):
    gate, run = Gate(), Bert.run

    def gated(self, step):
        gate.num_inputs += len(step)
        while not gate.opened.wait(0.01):
            self.progress += 1  # Slow, but not stuck.
        return run(self, step)

    monkeypatch.setattr(Bert, "run", gated)
    yield gate
    gate.opened.set()


class Cluster:
    def __init__(self, http, stack, folder):
        self.http, self._stack, self._folder = http, stack, folder

    async def add(self, model, drain=None, state="ready"):
        settings = WorkerSettings(
            model=str(model), served_model_name="m", discovery_dir=self._folder, threads=1
        )
        card = (
            await self._stack.enter_async_context(prepare_worker(settings, "embed", drain))
        ).card
        await self.await_worker(id=card.id, state=state)
        return card.id

    async def await_worker(self, **fields):
        async def is_there():
            workers = (await self.http.get("/admin/cluster")).json()["workers"]
            return any(fields.items() <= each.items() for each in workers)

        await until(is_there)

    def send(self, texts=TEXTS):
        return asyncio.create_task(self.http.post("/v1/embeddings", json={"input": texts}))

    async def record(self, response):
        return (await self.http.get(f"/admin/requests/{response.headers['x-request-id']}")).json()


@asynccontextmanager
async def open_cluster(folder, **settings):
    async with (
        AsyncExitStack() as workers,
        prepare_frontend(FrontendSettings(discovery_dir=folder, http_port=0, **settings)) as url,
        httpx.AsyncClient(base_url=url, timeout=60) as http,
    ):
        yield Cluster(http, workers, folder)


def vectors(response):
    return [each["embedding"] for each in response.raise_for_status().json()["data"]]


async def test_the_idle_worker_is_chosen_and_full_queues_refuse(model, tmp_path, gate):
    async with open_cluster(tmp_path, router=RouterSettings(max_queued=0)) as cluster:
        ids = {await cluster.add(model), await cluster.add(model)}
        sent = [cluster.send(), cluster.send()]
        await until(lambda: gate.num_inputs == 2 * len(TEXTS))
        refused = await cluster.send()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        gate.opened.set()
        assert {(await cluster.record(await each))["decode_worker"] for each in sent} == ids
        assert (await cluster.send()).is_success


async def test_a_client_that_leaves_cancels_its_inputs(model, tmp_path, gate):
    async with open_cluster(tmp_path) as cluster:
        await cluster.add(model)
        sent = cluster.send(["the race goes on"] * 2000)
        await cluster.await_worker(running=1)
        sent.cancel()
        await cluster.await_worker(running=0, waiting=0)
        gate.opened.set()
        assert (await cluster.send()).is_success
        assert gate.num_inputs < 2000
        records = (await cluster.http.get("/admin/requests")).json()["requests"]
        assert [each["outcome"] for each in records] == ["stop", "cancelled"]


async def test_a_draining_worker_finishes_what_it_has_and_then_ends(model, tmp_path, gate):
    async with open_cluster(tmp_path, failover_timeout=0.1) as cluster:
        worker, sent = await cluster.add(model, drain := Drain()), cluster.send()
        await until(lambda: gate.num_inputs)
        assert (await cluster.http.post(f"/admin/workers/{worker}/drain")).status_code == 202
        assert (await cluster.send()).status_code == 503
        assert not drain.ended.is_set()
        gate.opened.set()
        assert len(vectors(await sent)) == len(TEXTS)
        await until(drain.ended.is_set, patience_s=10)


async def test_a_trace_reaches_the_worker(model, tmp_path, monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.urls["http/protobuf"])
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        async with open_cluster(tmp_path) as cluster:
            await cluster.add(model)
            await cluster.send(["a"])
            (root,) = await until(lambda: collector.named("embeddings"))
            (work,) = await until(lambda: collector.named("encode"))
    assert (work.service, work.parent_id) == ("baton-embed-worker", root.id)
    assert root.attributes["gen_ai.usage.input_tokens"] == 3


async def test_other_weights_take_over_a_name_at_once_and_with_no_error(model, tmp_path):
    async with open_cluster(tmp_path / "discovery") as cluster:
        old = await cluster.add(model, Drain())
        new = await cluster.add(save_encoder(tmp_path / "other", seed=1), state="incompatible")
        before = await cluster.send()
        await cluster.http.post(f"/admin/workers/{old}/drain")
        after = await cluster.send()
        assert [(await cluster.record(r))["decode_worker"] for r in (before, after)] == [old, new]
        assert vectors(before) != vectors(after)
        assert before.json()["system_fingerprint"] != after.json()["system_fingerprint"]


async def test_two_versions_of_a_reranker_serve_side_by_side(tmp_path):
    async def both_have_ranked():
        body = {"query": TEXTS[0], "documents": TEXTS}
        ranking = (await cluster.http.post("/v1/rerank", json=body)).raise_for_status().json()
        assert (
            results.setdefault(ranking["system_fingerprint"], ranking["results"])
            == (ranking["results"])
        )
        return len(results) == 2

    results = {}
    async with open_cluster(tmp_path / "discovery") as cluster:
        for seed in 0, 1:
            await cluster.add(save_encoder(tmp_path / str(seed), reranks=True, seed=seed))
        await until(both_have_ranked)


@pytest.mark.parametrize("dies", [True, False], ids=["dies", "freezes"])
async def test_a_request_outlives_its_worker(model, tmp_path, dies):
    flags = f"--model={model}", "--served-model-name=m", f"--discovery-dir={tmp_path}"
    with started("embed-worker", *flags) as first:
        async with open_cluster(tmp_path) as cluster:
            await cluster.await_worker(state="ready")
            expected = vectors(await cluster.send())
            psutil.Process(first.pid).suspend()
            sent = cluster.send()

            async def is_sent():
                records = (await cluster.http.get("/admin/requests")).json()["requests"]
                return len(records) == 2 and records[0]["attempts"]

            await until(is_sent)
            if dies:
                first.popen.kill()
            second = await cluster.add(model)
            np.testing.assert_allclose(vectors(response := await sent), expected, atol=1e-5)
            record = await cluster.record(response)
            assert (record["attempts"], record["decode_worker"]) == (2, second)
