"""A worker's role and state (ready, draining or stuck), and notifications when they change."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from baton.runtime.cards import Role, Status, WorkerId
from baton.runtime.errors import EngineError

log = logging.getLogger(__name__)

GIVE_UP_S = 60.0

Listener = Callable[[Status], None]


class WorkerStatus:
    def __init__(self, worker_id: WorkerId, role: Role) -> None:
        self._id, self.status = worker_id, Status(role)
        self._is_draining = self._is_stuck = False
        self._listeners: list[Listener] = []
        self._changed = asyncio.Event()

    @contextmanager
    def subscribe(self, listener: Listener) -> Iterator[None]:
        """Calls `listener` with the status now, and after each change until the block ends."""
        self._listeners.append(listener)
        try:
            listener(self.status)
            yield
        finally:
            self._listeners.remove(listener)

    def begin_draining(self) -> None:
        self._is_draining = True
        self.set_role(self.status.role)

    def note_stuck(self, is_stuck: bool) -> None:
        self._is_stuck = is_stuck
        self.set_role(self.status.role)

    async def fail_if_stuck(self) -> NoReturn:
        """Raises if the engine stays stuck for `GIVE_UP_S`, since only a restart can help."""
        while True:
            self._changed.clear()
            try:
                async with asyncio.timeout(GIVE_UP_S if self._is_stuck else None):
                    await self._changed.wait()
            except TimeoutError:
                raise EngineError(f"the engine has been stuck for {GIVE_UP_S:g} s") from None

    def set_role(self, role: Role) -> None:
        draining = self._is_draining
        status = Status(role, "stuck" if self._is_stuck else "draining" if draining else "ready")
        if status != self.status:
            self.status = status
            level = logging.WARNING if self._is_stuck else logging.INFO
            log.log(level, "%s is now a %s %s worker", self._id, status.state, role)
            self._changed.set()
            for listener in self._listeners:
                listener(status)
