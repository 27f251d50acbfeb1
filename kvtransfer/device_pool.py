"""A KV pool on a GPU. Data for sockets and tiers is staged in pinned host memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from baton.kvtransfer.pool import Span

_Parts = Sequence[torch.Tensor]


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
    def reading(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        staged, on_host, on_device = self._stage(spans)
        self._copy(on_device, on_host)
        yield staged

    @contextmanager
    def writing(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        staged, on_host, on_device = self._stage(spans)
        yield staged
        self._copy(on_host, on_device)

    def _stage(self, spans: Sequence[Span]) -> tuple[memoryview, _Parts, _Parts]:
        """torch caches pinned memory, so only the first allocation of each size is slow."""
        self.set_device()
        sizes = [size for _, size in spans]
        staged = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=self._tensor.is_cuda)
        on_device = [self._tensor[offset : offset + size] for offset, size in spans]
        return staged.numpy().data, staged.split_with_sizes(sizes), on_device

    def _copy(self, sources: _Parts, targets: _Parts) -> None:
        """Queues every copy, and then waits once."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        if self._stream:
            self._stream.synchronize()


def _runtime() -> str:
    return f"cu{torch.version.cuda.partition('.')[0]}" if torch.version.cuda else "rocm"
