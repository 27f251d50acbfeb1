"""Serving an app, inside a process that has its own event loop and signals, and ending well."""

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from email.utils import formatdate

from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.server import ServerState

from baton.frontend.http.connection import KEEP_ALIVE_S, Clients, Connection
from baton.frontend.http.listener import Listener, affordable
from baton.runtime.drain import Drain
from baton.runtime.settings.commands import FrontendSettings
from baton.runtime.settings.frontend import HttpSection
from baton.runtime.tasks import Job, in_background

_GRACE_S = 1.5  # For replies in progress, at a stop.
_FAREWELL_S = 0.4  # For the errors that end the rest to reach their clients.
_CHECK_S, _POLL_S = 1.0, 0.01


@asynccontextmanager
async def serving(
    app: ASGIApp,
    listening: socket.socket,
    tls: ssl.SSLContext | None,
    backend: Job,
    drain: Drain,
    settings: FrontendSettings,
) -> AsyncIterator[None]:
    """`backend` is what replies depend on. Stopping it ends the late ones with a proper error."""
    with closing(_Server(app, listening, tls, settings)) as server:
        try:
            draining = drain.carry_out(server.drain, settings.drain_timeout)
            async with in_background(backend, server.check_clients(), draining):
                try:
                    yield
                finally:
                    await server.finish(0 if drain.ended.is_set() else _GRACE_S)
        finally:
            await server.finish(_FAREWELL_S)
            await server.abandon()


class _Server:
    def __init__(
        self,
        app: ASGIApp,
        listening: socket.socket,
        tls: ssl.SSLContext | None,
        settings: HttpSection,
    ) -> None:
        config = Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # Or a client could claim to be on loopback.
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        config.load()
        self._state = state = ServerState()
        clients = Clients(affordable(settings.max_connections), settings.client_timeout)
        self._clients = clients
        self._listener = Listener(
            listening, tls, clients, lambda: Connection(config, state, clients)
        )

    def close(self) -> None:
        self._listener.close()

    async def check_clients(self) -> None:
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            now = time.monotonic()
            for connection in self._clients.all():
                connection.check(now)
            await asyncio.sleep(min(_CHECK_S, self._clients.timeout_s / 4))

    async def drain(self) -> None:
        """A load balancer lags, so requests are still taken while those in flight finish."""
        self._clients.is_draining = True
        for connection in self._clients.all():
            connection.close_after_reply()
        if in_flight := set(self._state.tasks):
            await asyncio.wait(in_flight)
        await self.finish(None)

    async def finish(self, timeout_s: float | None) -> None:
        """Take no more requests, and wait until the replies have been sent."""
        self._listener.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._close_idle() or self._listener.is_opening():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)

    async def abandon(self) -> None:
        for connection in self._clients.all():
            connection.drop()
        if tasks := set(self._state.tasks):  # Most end by themselves, once their client is gone.
            for task in (await asyncio.wait(tasks, timeout=10 * _POLL_S))[1]:
                task.cancel()

    def _close_idle(self) -> bool:
        """Whether anything is left to send."""
        connections = self._clients.all()
        for connection in connections:
            connection.shutdown()
        return bool(self._state.tasks) or any(each.has_unsent_bytes() for each in connections)
