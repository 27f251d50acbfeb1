"""A rank's share on a GPU. The weights go first, and the pool gets what a step leaves over."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from baton.engine.loading.devices import step_tokens
from baton.engine.loading.kernel_choice import KernelInfo, quantization_of
from baton.engine.loading.sizing import GpuMemory, count_gpu_blocks, lack_of_gpu_memory
from baton.engine.ranks.topology import Topology
from baton.kernels.cores import CoreShare
from baton.kernels.device_memory import DeviceMemory
from baton.kernels.layout import BlockMemory, KvLayout, KvMemory
from baton.kernels.model import Model
from baton.kernels.spec import ModelSpec, Quantization
from baton.kernels.triton.model import TritonModel
from baton.kernels.weights import Weights
from baton.runtime.settings.commands import EngineSettings


class OnGpu:
    def __init__(
        self,
        settings: EngineSettings,
        gpu: int,
        spec: ModelSpec,
        weights: Weights,
        layout: KvLayout,
        max_positions: int,
    ) -> None:
        """Blocks while it loads the weights and profiles a step."""
        self._settings, self._layout = settings, layout
        self._device, quantization = torch.device("cuda", gpu), quantization_of(settings)
        torch.cuda.set_device(self._device)
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        self.room = GpuMemory(total_bytes, free_bytes, weights.num_bytes(quantization))
        count_gpu_blocks(settings, layout, self.room)  # Refuses weights that cannot fit.
        # A graph holds all layers, and these splits stop within each.
        exchanges = (split := Topology.of(settings).split).num_ranks > split.pipeline
        with self._naming_flags("loading the weights and profiling a step"):
            self._model = TritonModel(
                spec,
                weights,
                None,
                device=self._device,
                quantization=quantization,
                enforce_eager=settings.enforce_eager or exchanges,
                max_num_seqs=settings.max_num_seqs,
                max_model_len=settings.max_model_len or max_positions,
            )
            held_bytes = torch.cuda.memory_allocated(self._device)
            step_bytes = self._model.profile(layout, step_tokens(settings))
        self.room = GpuMemory(total_bytes, free_bytes, held_bytes, step_bytes)
        self.kernels = KernelInfo("triton", warning="; ".join(self._model.kernels.warnings) or None)

    def load(self, num_blocks: int) -> tuple[Model[Any], BlockMemory]:
        with self._naming_flags("making the pool and the graphs"):
            self._model.attach(memory := DeviceMemory(self._layout, num_blocks, self._device))
        return self._model, memory

    def synchronize(self) -> None:
        self._model.synchronize()

    @contextmanager
    def _naming_flags(self, doing: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise lack_of_gpu_memory(f"{self._device} ran out of memory while {doing}") from error


def interpreted_model(
    spec: ModelSpec,
    weights: Weights,
    memory: KvMemory,
    _cores: CoreShare,
    quantization: Quantization | None,
) -> Model[Any]:
    """The GPU's kernels, on the CPU."""
    return TritonModel(spec, weights, memory, device=torch.device("cpu"), quantization=quantization)
