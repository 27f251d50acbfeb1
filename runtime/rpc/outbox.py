"""Gathers what is due on a stream, so that it leaves as one message."""

import asyncio
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Outbox(Generic[Item]):
    def __init__(self) -> None:
        self._items: list[Item] = []
        self._filled = asyncio.Event()

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._filled.set()

    def nudge(self) -> None:
        """Make the next `take` return at once, even with nothing."""
        self._filled.set()

    async def take(self, patience_s: float | None = None) -> list[Item]:
        """Everything put so far. Empty if nothing came within `patience_s`."""
        if not self._filled.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await self._filled.wait()
        self._filled.clear()
        items, self._items = self._items, []
        return items
