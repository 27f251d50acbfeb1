"""The seam under borrowing: something that copies bytes out of a peer's pool."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from baton.kvtransfer.plan import ByteRange


class Transport(Protocol):
    """Serves this worker's pool to peers, and reads theirs. Neither runs on the event loop."""

    name: str
    endpoint: bytes  # What a peer's transport of the same name needs in order to read from us.

    def read(self, endpoint: bytes, ranges: Sequence[ByteRange]) -> Future[None]:
        """Start copying ranges of a peer's pool into ours.

        The future ends, perhaps with a `TransferError`, only once nothing more can be written.
        Until then the targets must not be reused, however long that takes: a read of a frozen
        peer cannot always be stopped.
        """

    def close(self) -> None: ...
