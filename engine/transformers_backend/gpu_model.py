"""`GpuTransformersModel`, whose logits stay on the GPU for Triton's sampler."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from baton.engine.transformers_backend.layers import AttentionLayer
from baton.engine.transformers_backend.model import TransformersModel
from baton.kernels.device_memory import DeviceMemory
from baton.kernels.model import Batch
from baton.kernels.triton.compiling import is_compiling
from baton.kernels.triton.logits import TensorLogits
from baton.kernels.triton.sampling.sampler import DeviceSampler


class GpuTransformersModel(TransformersModel):
    """Sampling a GPU's batch on the host would take far longer than computing it."""

    def __init__(
        self,
        module: PreTrainedModel,
        layers: Sequence[AttentionLayer],
        memory: DeviceMemory,
        sampler: DeviceSampler,
    ) -> None:
        super().__init__(module, layers, memory)
        self._sampler, self._num_compiles_seen = sampler, 0

    @property
    def progress(self) -> int:
        self._num_compiles_seen += is_compiling()
        return super().progress + self._num_compiles_seen

    def forward(self, batch: Batch) -> Any:
        logits = self._logits(batch)
        # This copy has the stride that the sampler relies on, and is no inference tensor.
        rows = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
        return TensorLogits(rows.copy_(logits), self._sampler)
