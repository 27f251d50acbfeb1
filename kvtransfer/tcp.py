"""Reads over plain sockets, straight from one pool into the other.

A read is the server's key, a count, and that many (offset, size) pairs. The reply is those bytes.
"""

import hmac
import json
import secrets
import socket
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from baton.kvtransfer.plan import ByteRange
from baton.kvtransfer.transport import IDLE_PEER_S
from baton.runtime.errors import TransferError
from baton.runtime.network import listen
from baton.runtime.rpc import SILENCE_S

_HEADER = struct.Struct("<16sI")
_RANGE = struct.Struct("<QQ")
_MAX_RANGES = 1 << 16
_MAX_READS = 16  # At once.


class TcpTransport:
    name = "tcp"

    def __init__(self, pool: memoryview, host: str, advertise_host: str) -> None:
        self._pool = pool
        self._server = _Server(pool, host)
        self.endpoint = json.dumps(
            [advertise_host, self._server.port, self._server.key.hex()]
        ).encode()
        self._readers = ThreadPoolExecutor(_MAX_READS, "tcp-read")
        self._lock = threading.Lock()
        self._idle: dict[socket.socket, tuple[bytes, float]] = {}  # To which endpoint, since when.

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
                connection = socket.create_connection((host, port), timeout=SILENCE_S)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wanted = b"".join(_RANGE.pack(piece.source, piece.size) for piece in ranges)
            connection.sendall(_HEADER.pack(bytes.fromhex(key), len(ranges)) + wanted)
            for piece in ranges:
                _receive(connection, self._pool[piece.target : piece.target + piece.size])
        except (OSError, ValueError, TypeError) as error:
            if connection:
                connection.close()
            raise TransferError(f"the TCP read failed: {error}") from error
        with self._lock:
            self._idle[connection] = endpoint, time.monotonic()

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
    """Answers only those who know its key, which reaches a borrower over gRPC."""

    def __init__(self, pool: memoryview, host: str) -> None:
        self.key = secrets.token_bytes(16)
        self._pool = pool
        self._listener = listen(host, 0, "--host")
        self.port: int = self._listener.getsockname()[1]
        self._connections: set[socket.socket] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="tcp-accept", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for connection in self._listener, *self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake its thread.
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:
                self._closed.wait(0.1)  # Closed, or out of descriptors for now.
            else:
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(SILENCE_S)
            while self._answer(connection):
                connection.settimeout(2 * IDLE_PEER_S)  # The reader gives up on it first.
        self._connections.discard(connection)

    def _answer(self, connection: socket.socket) -> bool:
        key, count = _HEADER.unpack(_receive(connection, memoryview(bytearray(_HEADER.size))))
        if not hmac.compare_digest(key, self.key) or count > _MAX_RANGES:
            return False
        wanted = _receive(connection, memoryview(bytearray(count * _RANGE.size)))
        for offset, size in _RANGE.iter_unpack(wanted):
            if offset + size > len(self._pool):
                return False
            connection.sendall(self._pool[offset : offset + size])
        return True


def _receive(connection: socket.socket, into: memoryview) -> memoryview:
    rest = into
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the peer closed the connection")
        rest = rest[count:]
    return into
