"""A service's orderly end, which SIGTERM or an operator asks for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)


class Drain:
    """The process waits for `ended`, and then stops its service as Ctrl-C would."""

    def __init__(self) -> None:
        self.begun, self.ended = asyncio.Event(), asyncio.Event()

    async def carry_out(self, finish: Callable[[], Awaitable[object]], timeout_s: float) -> None:
        """For the service to run in the background. `finish` returns once no work is left."""
        await self.begun.wait()
        log.info("draining, for at most %g s (--drain-timeout)", timeout_s)
        try:
            async with asyncio.timeout(timeout_s):
                await finish()
        except TimeoutError:
            log.warning("stopping with work in hand, after %g s (--drain-timeout)", timeout_s)
        self.ended.set()
