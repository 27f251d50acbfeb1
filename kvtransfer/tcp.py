"""Baton's own KV transport, over TCP. Each rank listens on its own port.

A request is the server's random key, a count, and that many (offset, size) pairs. The response is
those bytes of the pool. The key reaches a receiver only over gRPC, and a connection that sends
anything else is closed. With `--cluster-secret` or certificates, connections also use mutual TLS,
which slows them.
"""

import hmac
import json
import secrets
import socket
import ssl
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from baton.kvtransfer.plan import ByteRange
from baton.kvtransfer.pool import Pool, batch_for_staging
from baton.runtime.errors import TransferError
from baton.runtime.host.network import listen, receive_into
from baton.runtime.rpc import heartbeats
from baton.runtime.rpc.trust import Trust

_HEADER = struct.Struct("<16sI")
_RANGE = struct.Struct("<QQ")
_MAX_RANGES = 1 << 16
_MAX_CONCURRENT_READS = 16
IDLE_PEER_S = 60.0  # A connection is closed after this long without a read.
MAX_UNAUTHENTICATED = 128  # Connections that have not sent the key yet. Each takes a thread.


class TcpTransport:
    name = "tcp"

    def __init__(self, pool: Pool, host: str, advertise_host: str, trust: Trust) -> None:
        # TLS is slow, and other users cannot sniff loopback traffic, so there the key is enough.
        self._pool, identity = pool, None if trust.is_local else trust.identity
        self._tls = identity.context(is_server=False) if identity else None
        self._peer_name = identity.peer_name if identity else None
        self._server = _Server(pool, host, identity.context(is_server=True) if identity else None)
        endpoint = advertise_host, self._server.port, self._server.key.hex()
        self.endpoint = json.dumps(endpoint).encode()
        self._readers = ThreadPoolExecutor(_MAX_CONCURRENT_READS, "tcp-read")
        self._lock = threading.Lock()
        # Connections kept for reuse, each with its endpoint and the time of its last read.
        self._idle: dict[socket.socket, tuple[bytes, float]] = {}

    def read(self, endpoint: bytes, ranges: Sequence[ByteRange]) -> Future[None]:
        return self._readers.submit(self._read, endpoint, ranges)

    def close(self) -> None:
        self._server.close()
        self._readers.shutdown(cancel_futures=True)
        for connection in self._idle:
            connection.close()

    def _read(self, endpoint: bytes, ranges: Sequence[ByteRange]) -> None:
        connection = self._reuse(endpoint)
        try:
            host, port, key = json.loads(endpoint)
            if connection is None:
                connection = socket.create_connection((host, port), timeout=heartbeats.SILENCE_S)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    name = self._peer_name or host
                    connection = self._tls.wrap_socket(connection, server_hostname=name)
            for start in range(0, len(ranges), _MAX_RANGES):
                self._request(connection, bytes.fromhex(key), ranges[start : start + _MAX_RANGES])
        except (OSError, ValueError, TypeError) as error:
            if connection:
                connection.close()
            raise TransferError(f"the TCP read failed: {error}") from error
        with self._lock:
            self._idle[connection] = endpoint, time.monotonic()

    def _request(self, connection: socket.socket, key: bytes, ranges: Sequence[ByteRange]) -> None:
        wanted = b"".join(_RANGE.pack(each.source, each.size) for each in ranges)
        connection.sendall(_HEADER.pack(key, len(ranges)) + wanted)
        for batch in batch_for_staging(self._pool, ((each.target, each.size) for each in ranges)):
            with self._pool.writing(batch) as into:
                receive_into(connection, into)

    def _reuse(self, endpoint: bytes) -> socket.socket | None:
        with self._lock:
            for connection, (peer, since) in list(self._idle.items()):
                if time.monotonic() - since > IDLE_PEER_S:
                    del self._idle[connection]
                    connection.close()
                elif peer == endpoint:
                    del self._idle[connection]
                    return connection
        return None


class _Server:
    def __init__(self, pool: Pool, host: str, tls: ssl.SSLContext | None) -> None:
        self.key = secrets.token_bytes(16)
        self._pool, self._tls = pool, tls
        self._listener = listen(host, 0, "--host")
        self.port: int = self._listener.getsockname()[1]
        self._connections: set[socket.socket] = set()
        self._unauthenticated: dict[socket.socket, None] = {}  # Oldest first.
        self._changed = threading.Condition()  # Guards the two collections above.
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="tcp-accept", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            for connection in self._listener, *self._connections:
                _interrupt(connection)
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:
                self._closed.wait(0.1)  # The listener is closed, or descriptors have run out.
            else:
                with suppress(OSError):  # The client has already disconnected.
                    self._admit(connection)

    def _admit(self, connection: socket.socket) -> None:
        connection.settimeout(heartbeats.SILENCE_S)
        if self._tls:
            connection = self._tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        with self._changed:
            # The oldest is dropped, so that idle connections cannot lock a real receiver out.
            while len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
                _interrupt(next(iter(self._unauthenticated)))
                self._changed.wait()
            self._connections.add(connection)
            self._unauthenticated[connection] = None
        try:
            threading.Thread(None, self._serve, "tcp-serve", [connection], daemon=True).start()
        except RuntimeError:  # No thread can be started now.
            self._drop(connection)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):
                if isinstance(connection, ssl.SSLSocket):
                    connection.do_handshake()
                while self._answer(connection):
                    connection.settimeout(2 * IDLE_PEER_S)  # The client must close it first.
        finally:
            self._drop(connection)

    def _answer(self, connection: socket.socket) -> bool:
        """Serves one read. Returns False if the connection must be closed."""
        key, count = _HEADER.unpack(receive_into(connection, memoryview(bytearray(_HEADER.size))))
        if not hmac.compare_digest(key, self.key) or count > _MAX_RANGES:
            return False
        self._stop_waiting_for_key(connection)
        wanted = receive_into(connection, memoryview(bytearray(count * _RANGE.size)))
        spans = list(_RANGE.iter_unpack(wanted))
        if any(offset + size > self._pool.num_bytes for offset, size in spans):
            return False
        for batch in batch_for_staging(self._pool, spans):
            with self._pool.reading(batch) as data:
                connection.sendall(data)
        return True

    def _stop_waiting_for_key(self, connection: socket.socket) -> None:
        with self._changed:
            self._unauthenticated.pop(connection, None)
            self._changed.notify()

    def _drop(self, connection: socket.socket) -> None:
        with self._changed:
            self._stop_waiting_for_key(connection)
            self._connections.remove(connection)
            connection.close()


def _interrupt(connection: socket.socket) -> None:
    """Wakes the thread that is blocked on this socket. Closing the socket would not."""
    with suppress(OSError):
        # `SSLSocket.shutdown` turns TLS off first, and the thread could then send plaintext.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
