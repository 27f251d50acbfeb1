"""`DeviceSampler`: uploads a step's table, queues the kernels, and brings their results back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from baton.kernels.device_memory import upload
from baton.kernels.triton.dots import using_device
from baton.kernels.triton.sampling import picking
from baton.kernels.triton.sampling.picking import SLAB_ROWS, SamplingWork
from baton.kernels.triton.sampling.scan import CHUNK
from baton.kernels.triton.sampling.table import CountSlots, PackedTable, RowScores, SamplingTable


@dataclass(frozen=True, slots=True)
class QueuedSampling:
    results: torch.Tensor  # On the device. It starts with each sampled row's token, as a valid id.
    _table: PackedTable
    _on_host: torch.Tensor
    _copied: torch.cuda.Event | None

    def wait(self) -> tuple[list[int], RowScores]:
        """Each token or `NONE`, and the scores. Work that was queued later is not awaited."""
        if self._copied:
            self._copied.synchronize()
        table, words = self._table, self._on_host.numpy()
        num_sampled, ids_at = table.sampled.size, 2 + table.num_alternatives
        scores = words[2 * num_sampled :].reshape(table.scored.size, table.score_words)
        floats = scores.view(np.float32)
        is_finite, ids = np.isfinite(floats[:, 0]).tolist(), scores[:, ids_at:].tolist()
        tokens = words[num_sampled : 2 * num_sampled].tolist()
        return tokens, RowScores(is_finite, floats[:, 1:ids_at], ids)


class DeviceSampler:
    """One model's sampler. It keeps the token counts of penalized sequences between steps."""

    def __init__(
        self, device: torch.device, sample: Callable[[SamplingWork], None] = picking.sample
    ) -> None:
        self.device, self.sample, self.slots = device, sample, CountSlots()
        self._counts: torch.Tensor | None = None

    def start(self, logits: torch.Tensor, table: SamplingTable) -> QueuedSampling:
        """Queue the table's work, and wait for nothing."""
        packed, device = table.pack(), self.device
        with using_device(device):
            results = torch.empty(packed.num_result_words, dtype=torch.int32, device=device)
            if len(results):
                words, counts = upload(packed.words, device), self._counts_for(logits)
                if packed.cleared.size:
                    start, size = packed.cleared
                    counts.index_fill_(0, words[start : start + size].long(), 0)
                with np.errstate(all="ignore"):  # The interpreter computes with infinities too.
                    self.sample(SamplingWork(logits, packed, words, counts, results))
            if device.type != "cuda":
                return QueuedSampling(results, packed, results, None)
            on_host = torch.empty(len(results), dtype=torch.int32, pin_memory=True)
            on_host.copy_(results, non_blocking=True)
            copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
            copied.record()
            return QueuedSampling(results, packed, on_host, copied)

    def start_costliest(self, logits: torch.Tensor, max_num_seqs: int) -> None:
        """Take the most memory that a step can, for profiling. The counts are then kept."""
        table, sequences = SamplingTable(), [object() for _ in range(max_num_seqs)]
        self.slots.reserve(sequences)
        slot = self.slots.count(table, sequences[0], [0, 0], 1, counts_prompt=True)
        # The interpreter has no memory to measure, and is slow.
        for _ in range(SLAB_ROWS if logits.is_cuda else 1):
            index = table.sample(0, (1, 1.0, 0.9, 0.0, 0), (slot, 1.1, 0, 0, 0, 0))
            table.score(0, ~index, 1)
        self.start(logits, table)

    def _counts_for(self, logits: torch.Tensor) -> torch.Tensor:
        """A model's logits always have the same stride, however they are sliced."""
        shape = self.slots.size, -(-logits.stride(0) // CHUNK.value) * CHUNK.value
        if self._counts is None or self._counts.shape != shape:
            self._counts = torch.empty(shape, dtype=torch.int32, device=logits.device)
        return self._counts
