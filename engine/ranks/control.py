"""What rank 0 and another rank tell each other. Activations go another way, in `groups.py`."""

import queue
import socket
import struct
import threading
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from baton.runtime.errors import RankLost

_LENGTH = struct.Struct("<I")
_MAX_BYTES = 1 << 28


class Range(NamedTuple):
    """What a transport takes as a `ByteRange`."""

    source: int
    target: int
    size: int


class _Message(msgspec.Struct, tag=True):
    pass


class Hello(_Message):
    rank: int


class Planned(_Message):
    """A rank knows its share, and has read none of it."""

    agreed: dict[str, str]  # What must be the same on every rank, by its name for users.
    num_blocks: int  # That it has room for.


class Start(_Message):
    rendezvous: str | int  # A folder if all ranks share a host, or else the port of rank 0's store.
    num_blocks: int  # On each rank.


class Loaded(_Message):
    weights: str | None  # A digest, from the first rank of each other host.


class Listen(_Message):
    """Open transports."""


class Listening(_Message):
    endpoints: dict[str, bytes]  # By transport.


class Run(_Message):
    arrays: list[bytes]  # A batch's.


class Read(_Message):
    number: int
    transport: str
    endpoint: bytes
    ranges: list[Range]


class ReadEnded(_Message):
    number: int
    problem: str | None


class Progress(_Message):
    count: int


class Failed(_Message):
    problem: str


Message = (
    Hello
    | Planned
    | Start
    | Loaded
    | Listen
    | Listening
    | Run
    | Read
    | ReadEnded
    | Progress
    | Failed
)
Expected = TypeVar("Expected", bound=_Message)


class RankChannel:
    """Any thread may send, and never waits. One at a time receives."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.name, self.connection = name, connection  # The name is of the other end.
        self._incoming = connection.makefile("rb")
        self._outgoing: queue.Queue[bytes | None] = queue.Queue()
        self._sender = threading.Thread(target=self._send_all, name="rank-send", daemon=True)
        self._sender.start()

    def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message)
        self._outgoing.put(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Message:
        """Raises `RankLost` once the other end has failed or gone."""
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
        """What was sent gets a moment to leave."""
        self._outgoing.put(None)
        self._sender.join(timeout=0.2)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self._incoming.close()
        self.connection.close()

    def _send_all(self) -> None:
        with suppress(OSError):  # The receiver hears of it.
            while (data := self._outgoing.get()) is not None:
                self.connection.sendall(data)
