"""Accepting connections, and never holding more than a fixed number.

The event loop's own server would not do: it shows a TLS connection only after its handshake.
"""

import asyncio
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from baton.frontend.http.connection import Clients, Connection

log = logging.getLogger(__name__)

_SPARE = 256  # Connections beyond those served: for probes, and for telling the others so.
_OWN_DESCRIPTORS = 256  # For workers, discovery and files.
_BATCH = 64  # Well under the spare, so that one is read before later ones can push it out.
_PAUSE_S = 0.1
# Left to itself, the kernel takes megabytes for a client that has stopped reading.
_SEND_BUFFER_BYTES = 128 << 10


def affordable(max_connections: int) -> int:
    """As many of them as this process may open."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = max(1, descriptors - _SPARE - _OWN_DESCRIPTORS)
    if descriptors == resource.RLIM_INFINITY or max_connections <= room:
        return max_connections
    log.warning("serving %d connections at most; raise `ulimit -n` for --max-connections", room)
    return room


class Listener:
    def __init__(
        self,
        listening: socket.socket,
        tls: ssl.SSLContext | None,
        clients: Clients,
        make_connection: Callable[[], Connection],
    ) -> None:
        self._socket, self._tls = listening, tls
        self._clients, self._make_connection = clients, make_connection
        self._loop = asyncio.get_running_loop()
        self._opening: dict[asyncio.Task[None], None] = {}  # Oldest first.
        listening.setblocking(False)
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._listen()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        # A plain one opens within two turns. Cancelled, it would never hear that it was closed.
        if self._tls:
            for task in self._opening:
                task.cancel()

    def is_opening(self) -> bool:
        return bool(self._opening)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_BATCH):
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # Out of descriptors or memory. At once, it would only spin.
                log.warning("cannot accept a connection: %s", error.strerror)
                self._loop.remove_reader(self._socket.fileno())
                self._loop.call_later(_PAUSE_S, self._listen)
                return
            if not self._make_room():
                accepted.close()
                continue
            task = self._loop.create_task(self._open(accepted))
            task.add_done_callback(lambda done: self._opening.pop(done, None))
            self._opening[task] = None

    def _make_room(self) -> bool:
        """Whoever has been silent longest goes, so that idle connections lock nobody out."""
        waiting, opening = self._clients.waiting, self._opening
        room = self._clients.max_served + _SPARE - len(self._clients.served)
        if len(waiting) + len(opening) < room:
            return True
        if self._tls and len(opening) > len(waiting):  # Only a handshake can stay there for long.
            del opening[oldest := next(iter(opening))]
            oldest.cancel()
        elif waiting:
            next(iter(waiting)).drop()
        return room > 0

    async def _open(self, accepted: socket.socket) -> None:
        timeout_s = self._clients.timeout_s if self._tls else None
        with suppress(OSError):  # A failed handshake is the client's affair.
            await self._loop.connect_accepted_socket(
                self._make_connection, accepted, ssl=self._tls, ssl_handshake_timeout=timeout_s
            )
