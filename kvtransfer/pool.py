"""Byte-level access to a rank's KV memory, on the host or on a GPU, for transports and tiers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from baton.kernels.layout import KvMemory, Pages

STAGING_BYTES = 8 << 20
Span = tuple[int, int]  # An offset into a pool, and a size.


class Pool(Protocol):
    """Its methods are safe to call from any thread."""

    address: int
    num_bytes: int
    gpu: int | None
    gpu_runtime: str | None  # What torch was built for, such as "cu13" or "rocm".

    def set_device(self) -> None:
        """Makes the pool's GPU the calling thread's. A new thread would use GPU 0."""

    def reading(self, spans: Sequence[Span]) -> AbstractContextManager[memoryview]:
        """Yields the spans end to end, in host memory that is valid inside the `with` block."""

    def writing(self, spans: Sequence[Span]) -> AbstractContextManager[memoryview]:
        """Yields host memory to fill. The pool has the data once the `with` block ends normally."""


class HostPool:
    gpu: int | None = None
    gpu_runtime: str | None = None

    def __init__(self, memory: memoryview) -> None:
        self._memory, self.num_bytes = memory, len(memory)
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data

    def set_device(self) -> None:
        pass

    @contextmanager
    def reading(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        parts = [self._memory[offset : offset + size] for offset, size in spans]
        yield parts[0] if len(parts) == 1 else memoryview(bytearray().join(parts))

    @contextmanager
    def writing(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        parts = [self._memory[offset : offset + size] for offset, size in spans]
        if len(parts) == 1:
            yield parts[0]
            return
        yield (joined := memoryview(bytearray(sum(map(len, parts)))))
        for part in parts:
            part[:], joined = joined[: len(part)], joined[len(part) :]


def pool_of(memory: Any) -> Pool:
    if isinstance(memory, KvMemory):
        return HostPool(memory.bytes.data)
    from baton.kvtransfer.device_pool import DevicePool  # It imports torch.

    return DevicePool(memory.tensor)


def spans_of(pages: Pages, size: int) -> list[Span]:
    return [(page * size, size) for page in pages]


def batch_for_staging(pool: Pool, spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Cuts and groups spans, so that a GPU is waited for seldom and little memory is pinned.

    The host's spans stay apart, since a socket can then use them in place.
    """
    if isinstance(pool, HostPool):
        yield from ([span] for span in spans)
        return
    batch, room = list[Span](), STAGING_BYTES
    for offset, size in spans:
        while size:
            batch.append((offset, part := min(size, room)))
            offset, size, room = offset + part, size - part, room - part
            if not room:
                yield batch
                batch, room = [], STAGING_BYTES
    if batch:
        yield batch
