"""Collectives between the CPU ranks of one host, over Unix sockets in a private folder.

Gloo is not used here: it needs torch, and it listens on a TCP port that any local user can reach.
"""

import socket
import struct
import time
from pathlib import Path
from typing import Any

import numpy as np

from baton.runtime.host.network import receive_into

_RANK = struct.Struct("<I")
_REDIAL_S = 0.01


class SocketGroup:
    """Operations take arrays or CPU tensors, and raise `OSError` if a rank has disconnected."""

    def __init__(self, prefix: Path, rank: int, size: int, timeout_s: float) -> None:
        """Block until the other ranks have joined. Each listens at `{prefix}.{rank}`."""
        self.size, self._rank = size, rank
        self._peers: dict[int, socket.socket] = {}
        deadline = time.monotonic() + timeout_s
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{prefix}.{rank}")
            listener.listen(size)
            listener.settimeout(timeout_s)
            for lower in range(rank):
                self._peers[lower] = _dial(f"{prefix}.{lower}", deadline)
                self._peers[lower].sendall(_RANK.pack(rank))
            for _ in range(rank + 1, size):
                connection, greeting = listener.accept()[0], bytearray(_RANK.size)
                receive_into(connection, memoryview(greeting))
                self._peers[_RANK.unpack(greeting)[0]] = connection

    def __del__(self) -> None:
        for connection in self._peers.values():
            connection.close()

    def all_reduce(self, rows: Any) -> None:
        """Rank 0 computes the sum and sends it back, so that all ranks get identical bits."""
        if self._rank > 0:
            self.send(rows, 0)
            self.receive(rows, 0)
            return
        total = np.asarray(rows)
        term = np.empty(total.shape, total.dtype)
        for other in range(1, self.size):
            self.receive(term, other)
            total += term
        for other in range(1, self.size):
            self.send(total, other)

    def all_gather(self, everyone: Any, own: Any) -> None:
        """Fill `everyone`, which has a row for each rank."""
        if self._rank > 0:
            self.send(own, 0)
            self.receive(everyone, 0)
            return
        everyone[0] = own
        for other in range(1, self.size):
            self.receive(everyone[other], other)
        for other in range(1, self.size):
            self.send(everyone, other)

    def send(self, rows: Any, to: int) -> None:
        self._peers[to].sendall(_bytes_of(rows))

    def receive(self, rows: Any, source: int) -> None:
        receive_into(self._peers[source], _bytes_of(rows))


def _bytes_of(rows: Any) -> memoryview:
    array = np.asarray(rows)
    assert array.flags.c_contiguous  # Otherwise `reshape` copies, and received data would be lost.
    return array.reshape(-1).view(np.uint8).data


def _dial(path: str, deadline: float) -> socket.socket:
    while True:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            if time.monotonic() > deadline:
                raise TimeoutError("timed out") from None
            time.sleep(_REDIAL_S)
        else:
            return connection
