"""`Transport`: the interface that copies bytes from another worker's KV pool into this one's."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from baton.kvtransfer.plan import ByteRange
from baton.runtime.rpc import heartbeats

# KV is copied in chunks. Senders, receivers and tiers share this size limit and slowest speed.
_CHUNK_BYTES = 32 << 20
# Each chunk costs two round trips of control messages, in which a GPU could copy hundreds of MB.
_GPU_CHUNK_BYTES = 256 << 20
_SLOWEST_BYTES_PER_S = 10e6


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


def max_blocks_per_chunk(block_bytes: int, is_on_gpu: bool = False) -> int:
    return max(1, (_GPU_CHUNK_BYTES if is_on_gpu else _CHUNK_BYTES) // block_bytes)


def read_timeout_s(block_bytes: int, num_blocks: int) -> float:
    return heartbeats.SILENCE_S + num_blocks * block_bytes / _SLOWEST_BYTES_PER_S
