"""`Transport`: the interface that copies bytes from another worker's KV pool into this one's."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from baton.kvtransfer.plan import ByteRange


class Transport(Protocol):
    """Serves this worker's pool to peers, and reads theirs. Both happen off the event loop."""

    name: str
    endpoint: bytes  # What a peer passes to its own `read`, to read from this worker.

    def read(self, endpoint: bytes, ranges: Sequence[ByteRange]) -> Future[None]:
        """Starts copying ranges of a peer's pool into this worker's.

        The future completes, or fails with `TransferError`, only when nothing more can be written.
        Do not reuse the target blocks before that, however long it takes, because a read from a
        frozen peer cannot always be stopped.
        """

    def close(self) -> None: ...
