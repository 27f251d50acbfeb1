"""Loads a model on the transformers back end, on the CPU or on one GPU."""

import math
from collections.abc import Callable
from functools import partial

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
        module, memory, digest = load(folder)
        layers = self._decoder.architecture.layers
        return TransformersModel(module, layers, memory, self.cores), memory, digest

    def _load_on_cpu(self, folder: ModelFolder) -> tuple[PreTrainedModel, KvMemory, str]:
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
        return module, memory, digest_module(folder, module)

    def _load_on_gpu(self, folder: ModelFolder) -> tuple[PreTrainedModel, DeviceMemory, str]:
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
            held_bytes = torch.cuda.memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)
            self._run_largest_step(module)
            step_bytes = torch.cuda.max_memory_allocated(device) - held_bytes
            torch.cuda.empty_cache()
            memory = GpuMemory(total_bytes, free_bytes, held_bytes, step_bytes)
            num_blocks = count_gpu_blocks(settings, layout, memory)
            return module, DeviceMemory(layout, num_blocks, device), digest
        except torch.OutOfMemoryError as error:
            raise SettingsError(
                f"{device} ran out of memory while loading the model; lower "
                "--max-num-batched-tokens, --kv-cache-tokens or --gpu-memory-utilization"
            ) from error

    def _run_largest_step(self, module: PreTrainedModel) -> None:
        """A full step, late in a long sequence whose blocks are all the same one."""
        settings, decoder = self._settings, self._decoder
        end = min(settings.max_model_len or decoder.max_positions, _PROFILED_CONTEXT)
        count, blocks = min(step_tokens(settings), end), [0] * (end // settings.block_size + 1)
        prompts = [ScheduledChunk([0] * count, end - count, blocks, False)]
        prompts *= -(-step_tokens(settings) // count)
        num_logits = min(step_tokens(settings), max_seqs(settings) + MAX_EXTRA_LOGIT_ROWS)
        replies = [ScheduledChunk([0], 0, blocks[:1], True)] * num_logits
        memory = DeviceMemory(decoder.layout, 1, module.device)
        model = TransformersModel(module, decoder.architecture.layers, memory)
        model.forward(Batch.of(prompts + replies))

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
