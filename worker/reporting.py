"""Telling routers what is cached here and how busy the engine is."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from baton.engine.protocol import Reported
from baton.runtime.events.reports import Report, WorkerLoad
from baton.runtime.timing import now_ms
from baton.worker.tier import Tier

_STEADY_GAP_S = 0.25  # While no request comes or goes, and no prompt is in hand.
_GAP_PER_JOB_S = 0.0002  # A long queue takes long to report, and changes little from step to step.
_LONGEST_GAP_S = 1.0  # So that a listener notices even the loss of the last real report.
_BACKLOG = 256


class Reporter:
    def __init__(self, engine: Reported, tiers: Sequence[Tier], sends_kv_events: bool) -> None:
        self._engine, self._tiers, self._sends_kv_events = engine, tiers, sends_kv_events
        self._number = 0
        self._arrivals: list[str] = []
        self._last_load, self._last_ms = WorkerLoad(), now_ms()
        self._listeners: set[asyncio.Queue[Report]] = set()

    async def run(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GAP_S - self._silence_s()):
                    await self._engine.notifier.wait()
            if self._is_news(self._engine.load()):
                num_jobs = len(self._publish().load.queue)
                await asyncio.sleep(min(_GAP_PER_JOB_S * num_jobs, _LONGEST_GAP_S / 4))

    def snapshot(self) -> Report:
        latest = self._publish()  # The snapshot must follow every change that has a number.
        tiers = [tier.report(whole=True) for tier in self._tiers]
        whole = replace(latest, stored=self._engine.cached_hashes(), removed=(), tiers=tiers)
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

    def _is_news(self, load: WorkerLoad) -> bool:
        """Replies that merely grow change no plan, and a report costs a frontend a dozen tokens."""
        self._arrivals += self._engine.notifier.take_arrivals()
        last = self._last_load
        is_steady = load.streams == load.running == last.streams == last.running > 0 and not (
            load.waiting or load.queue or last.waiting or last.queue or self._arrivals
        )
        return not is_steady or self._silence_s() > _STEADY_GAP_S

    def _silence_s(self) -> float:
        return (now_ms() - self._last_ms) / 1000

    def _publish(self) -> Report:
        self._number += 1
        engine = self._engine
        stored, removed = engine.take_cache_changes()
        tiers = [tier.report(whole=False) for tier in self._tiers]
        arrivals, self._arrivals = self._arrivals + engine.notifier.take_arrivals(), []
        self._last_load, self._last_ms = engine.load(), now_ms()
        state = self._last_load, engine.timing(), arrivals
        report = self._screen(Report(self._number, False, stored, removed, *state, tiers))
        for backlog in self._listeners:
            with suppress(asyncio.QueueFull):
                backlog.put_nowait(report)
        return report

    def _screen(self, report: Report) -> Report:
        return report if self._sends_kv_events else replace(report, stored=(), removed=(), tiers=())
