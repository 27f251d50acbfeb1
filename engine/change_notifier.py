"""Telling a worker's reporter when its engine has something new."""

import asyncio
from contextlib import suppress


class ChangeNotifier:
    def __init__(self, gap_s: float = 0.01) -> None:
        self._gap_s = gap_s
        self._arrivals: list[str] = []
        self._has_any, self._has_end = asyncio.Event(), asyncio.Event()

    def note_change(self) -> None:
        """Of load or cache."""
        self._has_any.set()

    def note_arrival(self, request_id: str) -> None:
        self._arrivals.append(request_id)
        self._has_any.set()

    def note_end(self) -> None:
        self._has_any.set()
        self._has_end.set()

    def take_arrivals(self) -> list[str]:
        """The ids of the requests that have come since the last call."""
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    async def wait(self) -> None:
        """Return once anything has been noted since this last returned. For one caller.

        It waits at least `gap_s`, unless a request ends: that client's next one may come at once.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(self._gap_s):
                await self._has_end.wait()
        await self._has_any.wait()
        self._has_end.clear()
        self._has_any.clear()
