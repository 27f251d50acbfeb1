"""Runs one task for each worker in discovery, such as the task that holds a connection to it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from baton.runtime.cards import WorkerCard, WorkerId
from baton.runtime.discovery.protocol import Discovery

log = logging.getLogger(__name__)

RETRY_S = 0.5  # How long such a task waits before it reconnects to its worker.


class WorkerTasks:
    """A task is not cancelled when its worker leaves the list, so streams survive etcd outages."""

    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
        self._registered: set[WorkerId] = set()
        self._with_task: set[WorkerId] = set()

    def is_registered(self, worker: WorkerId) -> bool:
        return worker in self._registered

    async def run(
        self,
        follow: Callable[[WorkerCard], Awaitable[None]],
        on_listed: Callable[[], None] = lambda: None,
    ) -> None:
        """Start `follow` for each new worker. It should return when `is_registered` turns false.

        `on_listed` is called after each update of the list, once the new tasks have started.
        """

        async def track(card: WorkerCard) -> None:
            await follow(card)
            self._with_task.remove(card.id)
            log.info("%s worker %s has left", card.role, card.id)

        async with asyncio.TaskGroup() as group, aclosing(self._discovery.watch()) as changes:
            async for members in changes:
                self._registered = set(members)
                for worker, card in members.items():
                    if worker not in self._with_task:
                        self._with_task.add(worker)
                        group.create_task(track(card))
                asyncio.get_running_loop().call_soon(on_listed)
