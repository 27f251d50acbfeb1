import asyncio
import logging
from contextlib import aclosing

import pytest

from baton.runtime.errors import Unavailable
from baton.runtime.events import fallback_bus
from baton.runtime.events.fallback_bus import FallbackBus
from baton.runtime.events.nats_bus import open_nats
from baton.runtime.tasks import in_background
from support.fakes.reports import PEER, Mirror, Source
from support.programs.servers import Nats
from support.waiting import until


class Bus:
    """Fails at its next report while it is down, and takes `delay_s` over its first."""

    def __init__(self, source, is_up=True, delay_s=0):
        self.source, self.is_up, self.delay_s = source, is_up, delay_s
        self.calls = self.listeners = 0

    async def reports(self, worker):
        self.calls += 1
        self.listeners += 1
        try:
            await asyncio.sleep(self.delay_s)
            async with aclosing(self.source.reports()) as reports:
                async for report in reports:
                    if not self.is_up:
                        raise Unavailable("it is down")
                    yield report
        finally:
            self.listeners -= 1


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch, caplog):
    monkeypatch.setattr(fallback_bus, "_RETRY_S", 0.01)
    caplog.set_level(logging.INFO, "baton")


async def test_the_other_bus_is_left_alone_while_the_preferred_one_works():
    source, mirror = Source(), Mirror()
    preferred, other = Bus(source), Bus(source)
    async with in_background(mirror.follow(FallbackBus(preferred, other))):
        await until(lambda: mirror.matches(source))
        source.change()
        await until(lambda: mirror.matches(source))
    assert (other.calls, preferred.listeners, mirror.snapshots) == (0, 0, 1)


async def test_each_switch_brings_one_snapshot_and_one_line_in_the_log(caplog):
    source, mirror = Source(), Mirror()
    preferred, other = Bus(source), Bus(source)
    async with in_background(mirror.follow(FallbackBus(preferred, other))):
        await until(lambda: mirror.matches(source))
        for _ in range(2):
            preferred.is_up, preferred.calls = False, 0
            source.change()
            await until(lambda: preferred.calls > 5)
            source.change()
            await until(lambda: mirror.matches(source))
            preferred.is_up = True
            await until(lambda: other.listeners == 0)
            source.change()
            await until(lambda: mirror.matches(source))
    assert mirror.snapshots == 5
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"] * 2


async def test_a_preferred_bus_that_hangs_does_not_hold_up_the_first_snapshot():
    preferred, other = Bus(Source(), delay_s=60), Bus(Source())
    async with aclosing(FallbackBus(preferred, other).reports(PEER)) as reports, asyncio.timeout(2):
        assert (await anext(reports)).is_snapshot
    assert preferred.listeners == other.listeners == 0


async def test_a_slow_preferred_bus_is_waited_for_when_the_other_is_down():
    bus = FallbackBus(Bus(Source(), delay_s=0.7), Bus(Source(), is_up=False))
    async with aclosing(bus.reports(PEER)) as reports:
        assert (await anext(reports)).is_snapshot


async def test_it_is_unavailable_when_both_fail_and_logs_no_switch(caplog):
    source = Source()
    preferred, other = Bus(source), Bus(source, is_up=False)
    reports = FallbackBus(preferred, other).reports(PEER)
    await anext(reports)
    preferred.is_up = False
    source.change()
    with pytest.raises(Unavailable):
        await anext(reports)
    assert (preferred.listeners, other.listeners, caplog.text) == (0, 0, "")


async def test_reports_flow_through_a_restart_of_nats():
    source, mirror = Source(), Mirror()
    direct = Bus(source)

    def keeps_up():
        source.change(remove=1)
        return until(lambda: mirror.matches(source))

    with Nats() as server:
        async with (
            open_nats([server.url]) as bus,
            in_background(bus.publish(PEER.id, source), mirror.follow(FallbackBus(bus, direct))),
        ):
            await keeps_up()
            server.stop()
            await keeps_up()
            assert direct.listeners == 1
            server.start()
            while direct.listeners:
                await keeps_up()
            await keeps_up()
