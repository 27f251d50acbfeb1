"""Wakes a worker's reporter when the engine's load or cache has changed."""

import asyncio
from contextlib import suppress


class ChangeNotifier:
    def __init__(self, min_interval_s: float = 0.01) -> None:
        self._min_interval_s = min_interval_s
        self._arrivals: list[str] = []
        self._changed, self._request_ended = asyncio.Event(), asyncio.Event()

    def note_change(self) -> None:
        self._changed.set()

    def note_arrival(self, request_id: str) -> None:
        self._arrivals.append(request_id)
        self._changed.set()

    def note_end(self) -> None:
        self._changed.set()
        self._request_ended.set()

    def take_arrivals(self) -> list[str]:
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    async def wait(self) -> None:
        """Return once something has changed since the last return. Only one task may call this.

        Changes are batched for `min_interval_s`. The end of a request is reported at once, because
        its client may send the next one straight away.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(self._min_interval_s):
                await self._request_ended.wait()
        await self._changed.wait()
        self._request_ended.clear()
        self._changed.clear()
