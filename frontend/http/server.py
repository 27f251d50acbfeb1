"""Running an app on uvicorn, inside a process that has its own event loop and signals."""

import asyncio
import math
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from baton.runtime.drain import Drain
from baton.runtime.settings import Settings
from baton.runtime.tasks import Job, in_background

_GRACE_S = 1.5  # For replies in progress, at shutdown.
_KEEP_ALIVE_S = 75  # Longer than clients and load balancers keep theirs, so that they close first.


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, backend: Job, drain: Drain, settings: Settings
) -> AsyncIterator[None]:
    """`backend` is what replies depend on. Stopping it ends the late ones with a proper error."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,  # Or a client could claim to be on loopback.
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + 2,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))

    async def finish() -> None:
        server.should_exit = True
        await asyncio.wait([running])

    try:
        async with in_background(backend, drain.carry_out(finish, settings.drain_timeout)):
            try:
                yield
            finally:
                server.should_exit = True
                await asyncio.wait([running], timeout=_GRACE_S)
    finally:
        await running
