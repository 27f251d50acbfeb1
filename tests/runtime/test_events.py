from contextlib import aclosing
from dataclasses import replace

import pytest

from baton.runtime import wire
from baton.runtime.errors import Unavailable
from baton.runtime.grpc_events import GrpcEventBus
from support.engines import generate, random_prompt, request, running_worker


@pytest.fixture(params=[GrpcEventBus])
def bus(request):
    """The contract's tests run over every bus."""
    return request.param()


async def follow_until_current(reports, names, engine):
    """Returns the number of snapshots that it took."""
    snapshots = 0
    async for report in reports:
        if report.is_snapshot:
            snapshots += 1
            names.clear()
        names -= set(report.removed)
        names |= set(report.stored)
        if (names, report.load) == (set(engine.cached_names()), engine.load()):
            return snapshots
    raise AssertionError("the reports ended")


async def test_reports_add_up_to_the_workers_cache(bus, tiny_model, tmp_path):
    async with running_worker(tiny_model, "decode", tmp_path, kv_cache_tokens=128) as worker:
        await generate(worker.engine, request(random_prompt(70)))
        async with aclosing(bus.reports(worker.card.peer)) as reports:
            names = set()
            assert await follow_until_current(reports, names, worker.engine) == 1
            assert len(names) == 4
            await generate(worker.engine, request(random_prompt(100, seed=1)))
            assert await follow_until_current(reports, names, worker.engine) == 0
            assert len(names) == 7


async def test_a_lost_report_brings_a_snapshot(bus, tiny_model, tmp_path, monkeypatch):
    def lose_changes(report, to_wire=wire.report_to_wire):
        lost = report.stored and not report.is_snapshot
        return to_wire(replace(report, number=report.number + 1, stored=()) if lost else report)

    monkeypatch.setattr(wire, "report_to_wire", lose_changes)
    async with (
        running_worker(tiny_model, "decode", tmp_path) as worker,
        aclosing(bus.reports(worker.card.peer)) as reports,
    ):
        await anext(reports)
        await generate(worker.engine, request(random_prompt(70)))
        assert await follow_until_current(reports, set(), worker.engine) == 1


async def test_a_worker_is_not_mistaken_for_an_earlier_one_on_its_port(bus, tiny_model, tmp_path):
    async with running_worker(tiny_model, "decode", tmp_path) as worker:
        with pytest.raises(Unavailable, match=f"now belongs to {worker.card.id}"):
            await anext(bus.reports(replace(worker.card.peer, id="w-earlier")))
