"""Collects the items that are waiting to be sent on a stream, so that they go in one message."""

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

    def wake(self) -> None:
        """Makes the next `take` return at once, even if there are no items."""
        self._filled.set()

    async def take(self, timeout_s: float | None = None) -> list[Item]:
        """Waits for items, and returns them all. The list is empty if `timeout_s` passes first."""
        if not self._filled.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._filled.wait()
        self._filled.clear()
        items, self._items = self._items, []
        return items
