"""Graceful shutdown of a service, started by SIGTERM or by `baton drain`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)


class Drain:
    """Set `begun` to start draining. Once `ended` is set, the process stops as on Ctrl-C."""

    def __init__(self) -> None:
        self.begun, self.ended = asyncio.Event(), asyncio.Event()

    async def run(self, finish: Callable[[], Awaitable[object]], timeout_s: float) -> None:
        """Run this in the background. `finish` must return once the service has no work left."""
        await self.begun.wait()
        log.info("draining, for at most %g s (--drain-timeout)", timeout_s)
        try:
            async with asyncio.timeout(timeout_s):
                await finish()
        except TimeoutError:
            log.warning("stopping with unfinished work, after %g s (--drain-timeout)", timeout_s)
        self.ended.set()
