"""`TransformersModel`: a transformers module as the engine's `Model`."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from baton.engine.transformers_backend.attention import PagedAttention
from baton.engine.transformers_backend.hooks import AttentionCall, run_flat
from baton.engine.transformers_backend.layers import AttentionLayer
from baton.kernels.cores import CoreShare
from baton.kernels.device_memory import DeviceMemory, layers_of, upload
from baton.kernels.dtypes import Floats
from baton.kernels.layout import KvMemory
from baton.kernels.model import Batch
from baton.kernels.sampling import RowSampling, sample_row


class TransformersModel:
    def __init__(
        self,
        module: PreTrainedModel,
        layers: Sequence[AttentionLayer],
        memory: KvMemory | DeviceMemory,
        cores: CoreShare | None = None,
    ) -> None:
        """Without `cores`, torch's number of threads is left as it is."""
        assert not memory.layout.has_transposed_keys
        self._module, self._layers, self._cores = module, layers, cores
        self._block_size, self._num_layers_run = memory.layout.block_size, 0
        self._caches = [torch.unflatten(c, 3, (self._block_size, -1)) for c in layers_of(memory)]

    @property
    def progress(self) -> int:
        return self._num_layers_run

    def forward(self, batch: Batch) -> Floats:
        return self._logits(batch).float().cpu().numpy()

    @torch.inference_mode()
    def _logits(self, batch: Batch) -> torch.Tensor:
        if not batch.has_only_tokens:
            raise ValueError("transformers is given no embeddings, adapters or rotary positions")
        device, first = self._caches[0].device, self._num_layers_run
        attention = PagedAttention(batch, self._block_size, device)

        def attend(call: AttentionCall) -> torch.Tensor:
            self._claim_cores()
            index = self._num_layers_run - first
            self._num_layers_run += 1
            return attention.run(call, self._caches[index], self._layers[index].reach)

        inputs = batch.tokens, batch.positions, batch.logit_rows
        self._claim_cores()
        try:
            logits = run_flat(
                self._module, attend, *(upload(each.astype(np.int64), device) for each in inputs)
            )
        finally:
            if self._cores:
                self._cores.release()
        # Layers are told apart by their order, so one that was skipped would shift the others' KV.
        if (count := self._num_layers_run - first) != len(self._layers):
            raise RuntimeError(f"the model ran {count} of its {len(self._layers)} attention layers")
        return logits

    def sample(self, logits: Floats, params: Sequence[RowSampling]) -> list[int | None]:
        return [sample_row(*pair) for pair in zip(logits, params, strict=True)]

    def _claim_cores(self) -> None:
        if self._cores and (count := self._cores.claim()) != torch.get_num_threads():
            torch.set_num_threads(count)
