"""Byte-level access to a rank's KV memory, on the host or on a GPU, for transports and tiers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from baton.kernels.layout import KvMemory

STAGING_BYTES = 8 << 20


class Pool(Protocol):
    """Its methods are safe to call from any thread."""

    address: int
    num_bytes: int
    gpu: int | None

    def reading(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        """Yields this range in host memory. The view is valid only inside the `with` block."""

    def writing(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        """Yields host memory to fill. The pool has the data once the `with` block ends normally."""


class HostPool:
    gpu: int | None = None

    def __init__(self, memory: memoryview) -> None:
        self._memory, self.num_bytes = memory, len(memory)
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data

    def reading(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(self._memory[offset : offset + size])

    writing = reading


def pool_of(memory: Any) -> Pool:
    if isinstance(memory, KvMemory):
        return HostPool(memory.bytes.data)
    from baton.kvtransfer.device_pool import DevicePool  # It imports torch.

    return DevicePool(memory.tensor)


def split_for_staging(offset: int, size: int) -> Iterator[tuple[int, int]]:
    """Splits a range into (offset, size) parts, to limit the pinned memory that a copy needs."""
    for at in range(offset, offset + size, STAGING_BYTES):
        yield at, min(STAGING_BYTES, offset + size - at)
