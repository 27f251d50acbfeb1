"""Loads a model on the transformers back end, on the CPU or on one GPU."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from baton.engine.loading.choice import TransformersDecoder
from baton.engine.loading.devices import KernelInfo, gpus_for, max_seqs, step_tokens
from baton.engine.loading.on_cpu import share_cores
from baton.engine.loading.sizing import GpuMemory, capacity_of, count_gpu_blocks, reserve_blocks
from baton.engine.transformers_backend.model import TransformersModel
from baton.engine.transformers_backend.self_test import typical_error
from baton.engine.transformers_backend.weights import choose_dtype, digest_module, load_module
from baton.kernels.cores import CoreShare
from baton.kernels.device_memory import DeviceMemory
from baton.kernels.dtypes import DTYPES
from baton.kernels.layout import KvMemory
from baton.kernels.model import MAX_EXTRA_LOGIT_ROWS, Batch, ScheduledChunk
from baton.runtime.errors import ModelError, SettingsError, one_line
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.settings.commands import EngineSettings

if TYPE_CHECKING:
    from baton.kernels.triton.sampling.sampler import DeviceSampler

# Rounding to 16 bits moves logits by a few hundredths of their spread, and a fault by most of it.
_MAX_ERROR = 0.25
_PROFILED_CONTEXT = 32_768
_USE_ANOTHER_ENGINE = "use an external engine (--engine vllm or llamacpp)"


class TransformersLoader:
    def __init__(
        self, settings: EngineSettings, decoder: TransformersDecoder, cores: CoreShare | None = None
    ) -> None:
        self._settings, self._decoder = settings, decoder
        self._gpu = next(iter(gpus_for(settings, 1)), None)
        self.weights_type = choose_dtype(decoder.architecture, settings.dtype, self._gpu)
        self._weight_bytes = decoder.architecture.num_weights * DTYPES[self.weights_type].itemsize
        self.kernels = KernelInfo("transformers", warning=decoder.notice)
        self.slot = HostSlot() if self._gpu is None else None
        self.cores = (cores or share_cores(self.slot, settings.threads)) if self.slot else None
        self.synchronize: Callable[[], None] | None = None

    def load(self, folder: ModelFolder) -> tuple[TransformersModel, KvMemory | DeviceMemory, str]:
        """Returns the model, its KV memory, and the digest of its weights and config."""
        load = self._load_on_cpu if self._gpu is None else self._load_on_gpu
        return load(folder)

    def _load_on_cpu(self, folder: ModelFolder) -> tuple[TransformersModel, KvMemory, str]:
        assert self.slot
        assert self.cores
        layout, positions = self._decoder.layout, self._decoder.max_positions
        num_blocks = reserve_blocks(
            self.slot, self._settings, layout, positions, self._weight_bytes
        )
        capacity_of(self._settings, positions, num_blocks)  # Raises before the weights are read.
        torch.set_num_threads(self.cores.min_threads)  # The host's other workers are starting too.
        module = load_module(folder, self._decoder.architecture, self.weights_type)
        self._test(module)
        self.slot.keep_for(memory := KvMemory(layout, num_blocks))
        model = TransformersModel(module, self._decoder.architecture.layers, memory, self.cores)
        return model, memory, digest_module(folder, module)

    def _load_on_gpu(self, folder: ModelFolder) -> tuple[TransformersModel, DeviceMemory, str]:
        from baton.engine.transformers_backend.gpu_model import GpuTransformersModel  # Triton's.

        assert self._gpu is not None
        settings, layout = self._settings, self._decoder.layout
        torch.cuda.set_device(device := torch.device("cuda", self._gpu))
        self.synchronize = partial(torch.cuda.synchronize, device)
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        most = count_gpu_blocks(
            settings, layout, GpuMemory(total_bytes, free_bytes, self._weight_bytes)
        )
        capacity_of(settings, self._decoder.max_positions, most)
        module = load_module(folder, self._decoder.architecture, self.weights_type)
        digest = digest_module(folder, module)
        try:
            torch.nn.Module.to(module, device)
            self._test(module)
            sampler, layers = self._checked_sampler(device), self._decoder.architecture.layers
            held_bytes = torch.cuda.memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)
            trial = GpuTransformersModel(module, layers, DeviceMemory(layout, 1, device), sampler)
            sampler.start_costliest(trial.forward(self._largest_step()).tensor, max_seqs(settings))
            step_bytes = torch.cuda.max_memory_allocated(device) - held_bytes
            torch.cuda.empty_cache()
            memory = GpuMemory(total_bytes, free_bytes, held_bytes, step_bytes)
            pool = DeviceMemory(layout, count_gpu_blocks(settings, layout, memory), device)
            return GpuTransformersModel(module, layers, pool, sampler), pool, digest
        except torch.OutOfMemoryError as error:
            raise SettingsError(
                f"{device} ran out of memory while loading the model; lower "
                "--max-num-batched-tokens, --kv-cache-tokens or --gpu-memory-utilization"
            ) from error

    def _checked_sampler(self, device: torch.device) -> "DeviceSampler":
        from baton.kernels.triton.sampling.checking import check_sampler
        from baton.kernels.triton.sampling.sampler import DeviceSampler

        sampler = DeviceSampler(device)
        if warning := check_sampler(sampler, self._decoder.vocab_size, [torch.float32]):
            warning = "; ".join(filter(None, (self.kernels.warning, warning)))
            self.kernels = KernelInfo(self.kernels.name, warning=warning)
        return sampler

    def _largest_step(self) -> Batch:
        """A full step, late in a long sequence whose blocks are all the same one."""
        settings, decoder = self._settings, self._decoder
        end = min(settings.max_model_len or decoder.max_positions, _PROFILED_CONTEXT)
        count, blocks = min(step_tokens(settings), end), [0] * (end // settings.block_size + 1)
        prompts = [ScheduledChunk([0] * count, end - count, blocks, False)]
        prompts *= -(-step_tokens(settings) // count)
        num_logits = min(step_tokens(settings), max_seqs(settings) + MAX_EXTRA_LOGIT_ROWS)
        replies = [ScheduledChunk([0], 0, blocks[:1], True)] * num_logits
        return Batch.of(prompts + replies)

    def _test(self, module: PreTrainedModel) -> None:
        """The model passed with stand-in weights. This adds its real weights, types and device."""
        decoder, kv_dtype = self._decoder, self._decoder.layout.dtype
        try:
            error = typical_error(module, decoder.architecture.layers, decoder.vocab_size, kv_dtype)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:  # torch lacks some ops for some types and shapes.
            raise ModelError(
                f"this model does not run in {self.weights_type} on {module.device} "
                f"({one_line(failure):.200}); give another --dtype, or {_USE_ANOTHER_ENGINE}"
            ) from failure
        if error < _MAX_ERROR:
            return
        problem = f"differ from transformers' own by {error:.2f} of their spread"
        raise ModelError(
            f"with weights in {self.weights_type} and KV in {kv_dtype}, this model's logits "
            f"{problem if math.isfinite(error) else 'are not finite'}; give --kv-cache-dtype "
            f"bfloat16 or --dtype float32, or {_USE_ANOTHER_ENGINE}"
        )
