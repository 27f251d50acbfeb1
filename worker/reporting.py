"""Telling routers what is cached here and how busy the engine is."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from baton.engine.protocol import Engine
from baton.runtime.events import Report
from baton.worker.tier import Tier

_USUAL_GAP_S = 0.01
_GAP_PER_JOB_S = 0.0002  # A long queue takes long to report, and changes little from step to step.
_LONGEST_GAP_S = 1.0  # So that a listener notices even the loss of the last real report.
_BACKLOG = 256


class Reporter:
    def __init__(self, engine: Engine, tiers: Sequence[Tier], sends_kv_events: bool) -> None:
        self._engine, self._tiers, self._sends_kv_events = engine, tiers, sends_kv_events
        self._number = 0
        self._listeners: set[asyncio.Queue[Report]] = set()

    async def run(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GAP_S):
                    await self._engine.changed(_USUAL_GAP_S)
            num_jobs = len(self._publish().load.queue)
            await asyncio.sleep(min(_GAP_PER_JOB_S * num_jobs, _LONGEST_GAP_S / 4))

    def snapshot(self) -> Report:
        latest = self._publish()  # The snapshot must follow every change that has a number.
        tiers = [tier.report(whole=True) for tier in self._tiers]
        whole = replace(latest, stored=self._engine.cached_names(), removed=(), tiers=tiers)
        return self._screen(replace(whole, is_snapshot=True))

    async def reports(self) -> AsyncGenerator[Report]:
        """A snapshot, then each report. A listener that falls behind sees a gap in the numbers."""
        snapshot = self.snapshot()
        backlog: asyncio.Queue[Report] = asyncio.Queue(_BACKLOG)
        self._listeners.add(backlog)
        try:
            yield snapshot
            while True:
                yield await backlog.get()
        finally:
            self._listeners.remove(backlog)

    def _publish(self) -> Report:
        self._number += 1
        engine = self._engine
        stored, removed = engine.take_cache_changes()
        tiers = [tier.report(whole=False) for tier in self._tiers]
        state = engine.load(), engine.timing(), engine.take_arrivals()
        report = self._screen(Report(self._number, False, stored, removed, *state, tiers))
        for backlog in self._listeners:
            with suppress(asyncio.QueueFull):
                backlog.put_nowait(report)
        return report

    def _screen(self, report: Report) -> Report:
        return report if self._sends_kv_events else replace(report, stored=(), removed=(), tiers=())
