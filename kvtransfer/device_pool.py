"""A KV pool on a GPU. Data for sockets and tiers is staged in pinned host memory."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


class DevicePool:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.address, self.num_bytes = tensor, tensor.data_ptr(), len(tensor)
        self.gpu: int | None = tensor.device.index if tensor.is_cuda else None
        self.gpu_runtime = _runtime() if tensor.is_cuda else None
        # Copies use their own CUDA stream, so that they do not wait for the running step.
        self._stream = torch.cuda.Stream(tensor.device) if tensor.is_cuda else None  # type: ignore[no-untyped-call]

    def set_device(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)
            self._stream.query()  # torch binds no context for GPU 0 until a call needs one.

    @contextmanager
    def reading(self, offset: int, size: int) -> Iterator[memoryview]:
        self._copy(self._tensor[offset : offset + size], staged := self._stage(size))
        yield staged.numpy().data

    @contextmanager
    def writing(self, offset: int, size: int) -> Iterator[memoryview]:
        yield (staged := self._stage(size)).numpy().data
        self._copy(staged, self._tensor[offset : offset + size])

    def _stage(self, size: int) -> torch.Tensor:
        """torch caches pinned memory, so only the first allocation of each size is slow."""
        self.set_device()
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._tensor.is_cuda)

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Returns once the copy is complete."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            target.copy_(source)


def _runtime() -> str:
    return f"cu{torch.version.cuda.partition('.')[0]}" if torch.version.cuda else "rocm"
