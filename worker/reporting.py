"""Telling routers what is cached here and how busy the engine is."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import NoReturn

from baton.engine.protocol import Engine
from baton.runtime.events import Report

_SHORTEST_GAP_S = 0.01
_LONGEST_GAP_S = 1.0  # So that a listener notices even the loss of the last real report.
_BACKLOG = 256


class Reporter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._number = 0
        self._listeners: set[asyncio.Queue[Report]] = set()

    async def run(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GAP_S):
                    await self._engine.changed()
            self._publish()
            await asyncio.sleep(_SHORTEST_GAP_S)

    def snapshot(self) -> Report:
        self._publish()  # The snapshot must follow every change that has a number.
        return Report(self._number, True, self._engine.cached_names(), (), self._engine.load())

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

    def _publish(self) -> None:
        self._number += 1
        stored, removed = self._engine.take_cache_changes()
        report = Report(self._number, False, stored, removed, self._engine.load())
        for backlog in self._listeners:
            with suppress(asyncio.QueueFull):
                backlog.put_nowait(report)
