"""Byte-level access to a rank's KV memory, on the host or on a GPU, for transports and tiers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np

from baton.kernels.layout import KvMemory, Pages

STAGING_BYTES = 8 << 20


class Pool(Protocol):
    """Its methods are safe to call from any thread."""

    address: int
    num_bytes: int
    gpu: int | None
    gpu_runtime: str | None  # What torch was built for, such as "cu13" or "rocm".

    def set_device(self) -> None:
        """Makes the pool's GPU the calling thread's. A new thread would use GPU 0."""

    def reading(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        """Yields this range in host memory. The view is valid only inside the `with` block."""

    def writing(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        """Yields host memory to fill. The pool has the data once the `with` block ends normally."""


class HostPool:
    gpu: int | None = None
    gpu_runtime: str | None = None

    def __init__(self, memory: memoryview) -> None:
        self._memory, self.num_bytes = memory, len(memory)
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data

    def set_device(self) -> None:
        pass

    def reading(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(self._memory[offset : offset + size])

    writing = reading


def pool_of(memory: Any) -> Pool:
    if isinstance(memory, KvMemory):
        return HostPool(memory.bytes.data)
    from baton.kvtransfer.device_pool import DevicePool  # It imports torch.

    return DevicePool(memory.tensor)


@contextmanager
def reading_pages(pool: Pool, pages: Pages, size: int) -> Iterator[memoryview]:
    """Like `Pool.reading`, for pages of `size` bytes, end to end."""
    if len(pages) == 1:
        with pool.reading(pages[0] * size, size) as data:
            yield data
        return
    joined = bytearray()
    for page in pages:
        with pool.reading(page * size, size) as data:
            joined += data
    yield memoryview(joined)


@contextmanager
def writing_pages(pool: Pool, pages: Pages, size: int) -> Iterator[memoryview]:
    if len(pages) == 1:
        with pool.writing(pages[0] * size, size) as into:
            yield into
        return
    yield (joined := memoryview(bytearray(len(pages) * size)))
    for index, page in enumerate(pages):
        with pool.writing(page * size, size) as into:
            into[:] = joined[index * size : (index + 1) * size]


def split_for_staging(offset: int, size: int) -> Iterator[tuple[int, int]]:
    """Splits a range into (offset, size) parts, to limit the pinned memory that a copy needs."""
    for at in range(offset, offset + size, STAGING_BYTES):
        yield at, min(STAGING_BYTES, offset + size - at)
