"""Accepting connections, while keeping the number of open ones under a limit.

At most `--max-connections` plus 256 are open. At that limit, the one that has waited longest for a
complete request is closed. uvicorn's server cannot do this: it uses `loop.create_server`, which
reveals a TLS connection only after its handshake, so stalled handshakes would go uncounted.
"""

import asyncio
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from baton.frontend.http.connection import Connection, OpenConnections

log = logging.getLogger(__name__)

_SPARE_CONNECTIONS = 256  # Beyond `--max-connections`, for probes and for sending 429s.
_RESERVED_DESCRIPTORS = 256  # Kept for worker links, discovery and files.
# This is well under the spare, so a new connection is read before newer ones can evict it.
_ACCEPTS_PER_TURN = 64
_ACCEPT_RETRY_S = 0.1
# By default, the kernel buffers megabytes for each client that has stopped reading.
_SEND_BUFFER_BYTES = 128 << 10


def fit_to_ulimit(max_connections: int) -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = max(1, descriptors - _SPARE_CONNECTIONS - _RESERVED_DESCRIPTORS)
    if descriptors == resource.RLIM_INFINITY or max_connections <= room:
        return max_connections
    log.warning("serving %d connections at most; raise `ulimit -n` for --max-connections", room)
    return room


class Listener:
    def __init__(
        self,
        listening: socket.socket,
        tls: ssl.SSLContext | None,
        connections: OpenConnections,
        make_connection: Callable[[], Connection],
    ) -> None:
        self._socket, self._tls = listening, tls
        self._connections, self._make_connection = connections, make_connection
        self._loop = asyncio.get_running_loop()
        self.opening: dict[asyncio.Task[None], None] = {}  # An ordered set, oldest first.
        listening.setblocking(False)
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._listen()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        # Without TLS, a connection opens within two turns of the event loop. It is left to do so,
        # because cancelling it would skip its `connection_lost`.
        if self._tls:
            for task in self.opening:
                task.cancel()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # Out of descriptors or memory. Retrying at once would spin.
                log.warning("cannot accept a connection: %s", error.strerror)
                self._loop.remove_reader(self._socket.fileno())
                self._loop.call_later(_ACCEPT_RETRY_S, self._listen)
                return
            if not self._make_room():
                accepted.close()
                continue
            task = self._loop.create_task(self._open(accepted))
            task.add_done_callback(lambda done: self.opening.pop(done, None))
            self.opening[task] = None

    def _make_room(self) -> bool:
        """Evict the oldest waiting connection if needed. Returns whether a new one may open."""
        waiting, opening = self._connections.waiting, self.opening
        room = self._connections.max_active + _SPARE_CONNECTIONS - len(self._connections.active)
        if len(waiting) + len(opening) < room:
            return True
        if self._tls and len(opening) > len(waiting):  # Only a TLS handshake can stall there.
            del opening[oldest := next(iter(opening))]
            oldest.cancel()
        elif waiting:
            next(iter(waiting)).abort()
        return room > 0

    async def _open(self, accepted: socket.socket) -> None:
        timeout_s = self._connections.client_timeout_s if self._tls else None
        with suppress(OSError):  # A failed handshake is the client's problem, and is not logged.
            await self._loop.connect_accepted_socket(
                self._make_connection, accepted, ssl=self._tls, ssl_handshake_timeout=timeout_s
            )
