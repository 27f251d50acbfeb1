"""A GPU that takes a fixed time for each forward pass, and no CPU, under the real host code.

A step's metadata and sampling table are built and packed as for an 8B model. No kernel is launched,
and the sampled tokens are random.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from baton.kernels.model import MAX_EXTRA_LOGIT_ROWS, Batch
from baton.kernels.sampling import RowSampling
from baton.kernels.triton.attention import paged
from baton.kernels.triton.batch_metadata import MetadataBuilder, StepShape
from baton.kernels.triton.logits import TensorLogits
from baton.kernels.triton.sampling.picking import SamplingWork
from baton.kernels.triton.sampling.sampler import DeviceSampler, QueuedSampling
from baton.kernels.triton.sampling.table import SamplingTable
from baton.runtime.timing import now_ms

_CPU = torch.device("cpu")
_HEADS = 32, 8, 128  # Query heads, KV heads, and the size of each.


@dataclass(frozen=True, slots=True)
class _Event:
    at_ms: float

    def synchronize(self) -> None:
        time.sleep(max(self.at_ms - now_ms(), 0) / 1000)


class Stream:
    """Work starts once it is queued and the work before it has ended."""

    def __init__(self) -> None:
        self.idle_ms, self._ends_ms = 0.0, now_ms()

    def queue(self, duration_ms: float) -> _Event:
        starts_ms = max(now_ms(), self._ends_ms)
        self.idle_ms += starts_ms - self._ends_ms
        self._ends_ms = starts_ms + duration_ms
        return _Event(self._ends_ms)


class _NullSampler(DeviceSampler):
    def __init__(self, stream: Stream) -> None:
        super().__init__(_CPU, _random_tokens)
        self._stream = stream

    def start(self, logits: torch.Tensor, table: SamplingTable) -> QueuedSampling:
        queued = super().start(logits, table)
        event: Any = self._stream.queue(0)
        return replace(queued, _copied=event)


def _random_tokens(work: SamplingWork) -> None:
    valid, checked = work.results.view(2, -1)
    checked.copy_(valid.random_(work.logits.shape[1]))


class NullModel:
    def __init__(self, step_ms: float, max_num_seqs: int, vocab_size: int) -> None:
        self.progress, self.stream, self._step_ms = 0, Stream(), step_ms
        tilings = paged.tilings_of(*_HEADS, 0, torch.bfloat16, _CPU)
        self._builder = MetadataBuilder(_CPU, tilings=tilings)
        self._logits = torch.empty(max_num_seqs + MAX_EXTRA_LOGIT_ROWS, vocab_size)
        self._sampler = _NullSampler(self.stream)

    def forward(self, batch: Batch) -> Any:
        num_rows, num_chunks = len(batch.tokens), len(batch.row_starts) - 1
        shape = StepShape(num_rows, num_chunks, True) if num_rows == num_chunks else None
        self._builder.build(batch, shape)
        self.stream.queue(self._step_ms)
        self.progress += 1
        return TensorLogits(self._logits[: len(batch.logit_rows)], self._sampler)

    def sample(self, logits: Any, params: Sequence[RowSampling]) -> list[int | None]:
        raise NotImplementedError("the logits of a GPU have a sampler of their own")
