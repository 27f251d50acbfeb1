"""A task for each worker that discovery lists."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from baton.runtime.cards import WorkerCard, WorkerId
from baton.runtime.discovery.protocol import Discovery

log = logging.getLogger(__name__)

RETRY_S = 0.5


class WorkerTasks:
    """Discovery says whom to call, but never ends a call: that outlives discovery's own faults."""

    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
        self._listed: set[WorkerId] = set()
        self._followed: set[WorkerId] = set()

    def is_registered(self, worker: WorkerId) -> bool:
        return worker in self._listed

    async def run(
        self,
        follow: Callable[[WorkerCard], Awaitable[None]],
        on_listed: Callable[[], None] = lambda: None,
    ) -> None:
        """Start `follow` for each new worker. It should return once that one is not listed.

        `on_listed` is called after each listing, once its new workers' tasks have begun.
        """

        async def track(card: WorkerCard) -> None:
            await follow(card)
            self._followed.remove(card.id)
            log.info("%s worker %s has left", card.role, card.id)

        async with asyncio.TaskGroup() as group, aclosing(self._discovery.watch()) as changes:
            async for members in changes:
                self._listed = set(members)
                for worker, card in members.items():
                    if worker not in self._followed:
                        self._followed.add(worker)
                        group.create_task(track(card))
                asyncio.get_running_loop().call_soon(on_listed)
