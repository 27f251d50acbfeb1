"""A pool on a GPU. Bytes for sockets and tiers pass through pinned host memory."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


class DevicePool:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.address, self.num_bytes = tensor, tensor.data_ptr(), len(tensor)
        self.gpu: int | None = tensor.device.index if tensor.is_cuda else None
        # On a stream of their own, copies need not wait for the step that is running.
        self._stream = torch.cuda.Stream(tensor.device) if tensor.is_cuda else None  # type: ignore[no-untyped-call]

    @contextmanager
    def reading(self, offset: int, size: int) -> Iterator[memoryview]:
        self._copy(self._tensor[offset : offset + size], staged := self._stage(size))
        yield staged.numpy().data

    @contextmanager
    def writing(self, offset: int, size: int) -> Iterator[memoryview]:
        yield (staged := self._stage(size)).numpy().data
        self._copy(staged, self._tensor[offset : offset + size])

    def _stage(self, size: int) -> torch.Tensor:
        """torch keeps pinned memory for reuse, so only the first of each size is slow."""
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._tensor.is_cuda)

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """It has ended on return."""
        if self._stream:  # Left to its default device, a thread would take memory on card 0.
            torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            target.copy_(source)
