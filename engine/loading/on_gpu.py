"""Loads a shard on a GPU. The KV pool gets the memory that the weights and a step leave free."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from baton.engine.cache.spec import CacheSpec
from baton.engine.loading.devices import KernelInfo, max_seqs, quantization_of, step_tokens
from baton.engine.loading.sizing import GpuMemory, count_gpu_blocks, gpu_memory_error
from baton.engine.ranks.topology import Topology
from baton.kernels.device_memory import DeviceMemory
from baton.kernels.executor import Executor
from baton.kernels.layout import BlockMemory, KvLayout
from baton.kernels.program import Program
from baton.kernels.triton.model import TritonModel
from baton.runtime.settings.commands import EngineSettings


class GpuLoader:
    def __init__(
        self,
        settings: EngineSettings,
        program: Program,
        layout: KvLayout,
        spec: CacheSpec,
        max_positions: int,
        gpu: int,
        extra_bytes: int = 0,
    ) -> None:
        """Load the weights and profile a step, since the pool's size depends on both.

        `extra_bytes` are kept free for a prediction head.
        """
        self._layout, self.slot, self.cores = layout, None, None
        self._device, quantization = torch.device("cuda", gpu), quantization_of(settings)
        torch.cuda.set_device(self._device)
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        memory = GpuMemory(total_bytes, free_bytes, program.num_bytes(quantization) + extra_bytes)
        count_gpu_blocks(settings, layout, memory)  # Raises if the weights cannot fit.
        with self._explaining_oom("loading the weights and profiling a step"):
            self._model = TritonModel(
                program,
                None,
                device=self._device,
                quantization=quantization,
                enforce_eager=settings.enforce_eager,
                max_num_seqs=max_seqs(settings),
                max_model_len=settings.max_model_len or max_positions,
            )
            held_bytes = torch.cuda.memory_allocated(self._device) + extra_bytes
            step_bytes = self._model.profile(layout, step_tokens(settings))
        memory = GpuMemory(total_bytes, free_bytes, held_bytes, step_bytes)
        copies = Topology.of(settings).split.copies
        self.max_blocks = count_gpu_blocks(settings, layout, memory, copies, spec)
        self.synchronize = self._model.synchronize
        self.kernels = KernelInfo("triton", warning="; ".join(self._model.kernels.warnings) or None)

    def load(self, num_blocks: int) -> tuple[Executor, BlockMemory]:
        with self._explaining_oom("making the pool and the graphs"):
            self._model.attach(memory := DeviceMemory(self._layout, num_blocks, self._device))
        return self._model, memory

    @contextmanager
    def _explaining_oom(self, doing: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise gpu_memory_error(f"{self._device} ran out of memory while {doing}") from error
