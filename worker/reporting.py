"""Publishes a worker's reports for routers: its KV events, its load and its timing model.

Reports are numbered, so that a subscriber can detect a lost one and ask for a new snapshot.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from baton.engine.protocol import EngineStats
from baton.runtime.events.reports import Report, WorkerLoad
from baton.runtime.timing import now_ms
from baton.worker.tier import Tier

_STEADY_GAP_MS = 250  # Between reports while the same requests are only decoding.
# A long prefill queue is costly to report and changes little in a step, so each entry adds a delay.
_GAP_PER_QUEUED_S = 0.0002
_MAX_GAP_S = 1.0  # An idle worker reports too, or the loss of its last report would go unnoticed.
_MAX_BACKLOG = 256


class Reporter:
    def __init__(self, engine: EngineStats, tiers: Sequence[Tier], sends_kv_events: bool) -> None:
        self._engine, self._tiers, self._sends_kv_events = engine, tiers, sends_kv_events
        self._number = 0
        self._arrivals: list[str] = []
        self._last_load, self._last_ms = WorkerLoad(), now_ms()
        self._listeners: set[asyncio.Queue[Report]] = set()

    async def run(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAX_GAP_S - (now_ms() - self._last_ms) / 1000):
                    await self._engine.notifier.wait()
            if self._should_report(self._engine.load()):
                num_queued = len(self._publish().load.queue)
                await asyncio.sleep(min(_GAP_PER_QUEUED_S * num_queued, _MAX_GAP_S / 4))

    def snapshot(self) -> Report:
        """A report that lists the whole cache, where other reports list its changes."""
        latest = self._publish()  # Pending changes get their number before the snapshot does.
        tiers = [tier.report(full=True) for tier in self._tiers]
        full = replace(latest, stored=self._engine.cached_hashes(), removed=(), tiers=tiers)
        return self._filter_kv_events(replace(full, is_snapshot=True))

    async def reports(self) -> AsyncGenerator[Report]:
        """Yields a snapshot, then each report. A slow subscriber sees a gap in their numbers."""
        snapshot = self.snapshot()
        backlog: asyncio.Queue[Report] = asyncio.Queue(_MAX_BACKLOG)
        self._listeners.add(backlog)
        try:
            yield snapshot
            while True:
                yield await backlog.get()
        finally:
            self._listeners.remove(backlog)

    def _should_report(self, load: WorkerLoad) -> bool:
        """Whether to publish now. While the engine only decodes, reports are rate-limited.

        Such steps change no routing decision, and a report costs a frontend as much CPU as a dozen
        tokens.
        """
        self._arrivals += self._engine.notifier.take_arrivals()
        last = self._last_load
        is_steady = load.streams == load.running == last.streams == last.running > 0 and not (
            load.waiting or load.queue or last.waiting or last.queue or self._arrivals
        )
        return not is_steady or now_ms() - self._last_ms > _STEADY_GAP_MS

    def _publish(self) -> Report:
        self._number += 1
        engine = self._engine
        stored, removed = engine.take_cache_changes()
        tiers = [tier.report(full=False) for tier in self._tiers]
        arrivals, self._arrivals = self._arrivals + engine.notifier.take_arrivals(), []
        self._last_load, self._last_ms = engine.load(), now_ms()
        state = self._last_load, engine.timing(), arrivals
        report = self._filter_kv_events(Report(self._number, False, stored, removed, *state, tiers))
        for backlog in self._listeners:
            with suppress(asyncio.QueueFull):
                backlog.put_nowait(report)
        return report

    def _filter_kv_events(self, report: Report) -> Report:
        return report if self._sends_kv_events else replace(report, stored=(), removed=(), tiers=())
