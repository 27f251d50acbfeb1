"""A rank's KV memory as transports and tiers need it, whether it is on the host or on a GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from baton.kernels.layout import KvMemory

PIECE_BYTES = 8 << 20


class Pool(Protocol):
    """For any thread."""

    address: int
    num_bytes: int
    gpu: int | None

    def reading(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        """Those bytes, on the host, until the block ends."""

    def writing(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        """Host memory to fill. Once the block has ended without an error, the pool has it."""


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
    from baton.kvtransfer.device_pool import DevicePool  # With torch.

    return DevicePool(memory.tensor)


def in_pieces(offset: int, size: int) -> Iterator[tuple[int, int]]:
    """So that what is staged on the host stays small."""
    return (
        (at, min(PIECE_BYTES, offset + size - at))
        for at in range(offset, offset + size, PIECE_BYTES)
    )
