"""The control messages between rank 0 and another rank. Activations go through `collectives.py`."""

import queue
import socket
import struct
import threading
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from baton.kernels.model import ScheduledChunk
from baton.runtime.errors import RankLost

_LENGTH = struct.Struct("<I")
_MAX_BYTES = 1 << 28


class Range(NamedTuple):
    """The same fields as the `ByteRange` of `kvtransfer/`, which the engine may not import."""

    source: int
    target: int
    size: int


class _Message(msgspec.Struct, tag=True):
    pass


class Hello(_Message):
    rank: int


class Planned(_Message):
    """A rank has checked its shard, and waits to hear the pool's size."""

    shared_config: dict[str, str]  # `Shard.shared_config`, which rank 0 compares with its own.
    num_blocks: int  # The most that the rank has room for.


class Start(_Message):
    rendezvous: str | int  # A folder if all ranks share a host, or else the port of rank 0's store.
    num_blocks: int  # On each rank.


class Loaded(_Message):
    weights: str | None  # The model's digest. Only the first rank of each other host sends one.


class Listen(_Message):
    """Asks a rank to open its KV transports."""


class Listening(_Message):
    endpoints: dict[str, bytes]  # By transport.


class Run(_Message):
    chunks: Sequence[ScheduledChunk]


class Read(_Message):
    read_id: int
    transport: str
    endpoint: bytes
    ranges: list[Range]


class ReadEnded(_Message):
    read_id: int
    problem: str | None


class Progress(_Message):
    count: int


class Failed(_Message):
    problem: str


_ToLeader = Hello | Planned | Loaded | Listening | ReadEnded | Progress
_ToFollower = Start | Listen | Run | Read
Message = _ToLeader | _ToFollower | Failed
Expected = TypeVar("Expected", bound=_Message)


class RankChannel:
    """A connection between two ranks. Any thread may send, without blocking. One may receive."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.name, self.connection = name, connection  # `name` describes the other end, for errors.
        self._incoming = connection.makefile("rb")
        self._outgoing: queue.Queue[bytes | None] = queue.Queue()
        self._sender = threading.Thread(target=self._send_all, name="rank-send", daemon=True)
        self._sender.start()

    def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message, enc_hook=array.tolist)
        self._outgoing.put(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Message:
        """Raises `RankLost` if the other end has failed or disconnected."""
        try:
            (length,) = _LENGTH.unpack(self._incoming.read(_LENGTH.size))
            data = self._incoming.read(min(length, _MAX_BYTES))
            message: Message = msgspec.msgpack.decode(data, type=Message)
        except (OSError, ValueError, struct.error, msgspec.DecodeError):
            raise RankLost(f"{self.name} has gone") from None
        if isinstance(message, Failed):
            raise RankLost(f"{self.name} failed: {message.problem}")
        return message

    def expect(self, kind: type[Expected]) -> Expected:
        if not isinstance(message := self.receive(), kind):
            raise RankLost(f"{self.name} sent {type(message).__name__} for {kind.__name__}")
        return message

    def close(self) -> None:
        """Close the connection, after a short wait for queued messages to be sent."""
        self._outgoing.put(None)
        self._sender.join(timeout=0.2)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self._incoming.close()
        self.connection.close()

    def _send_all(self) -> None:
        with suppress(OSError):  # `receive` reports a broken connection.
            while (data := self._outgoing.get()) is not None:
                self.connection.sendall(data)
