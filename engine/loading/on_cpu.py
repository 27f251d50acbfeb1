"""Loads a shard on the CPU: chooses its kernels, and takes its share of memory and cores."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from baton.engine.cache.spec import CacheSpec
from baton.engine.loading.devices import KernelInfo, quantization_of
from baton.engine.loading.shared_weights import SharedWeights
from baton.engine.loading.sizing import reserve_blocks
from baton.engine.optional_torch import needs_torch
from baton.engine.ranks.topology import Topology
from baton.kernels.cores import CoreShare
from baton.kernels.dtypes import Quantization
from baton.kernels.executor import Executor
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.native.choice import NativeKernels, NativeUnavailable, choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.program import Program
from baton.runtime.errors import SettingsError
from baton.runtime.host import resources
from baton.runtime.host.registry import HostSlot, SharedMemory
from baton.runtime.settings.commands import EngineSettings
from baton.runtime.settings.engine import EngineSection

Build = Callable[[Program, KvMemory, CoreShare], Executor]


class CpuLoader:
    def __init__(
        self,
        settings: EngineSettings,
        program: Program,
        layout: KvLayout,
        spec: CacheSpec,
        max_positions: int,
        weights: SharedWeights | None,
        cores: CoreShare | None = None,
        extra_bytes: int = 0,
    ) -> None:
        """`extra_bytes` are kept free for a prediction head."""
        self._program, self._layout = program, layout
        self.slot, self.synchronize = HostSlot(), None
        self.kernels, chosen = _choose_kernels(settings)
        quantization, shared = quantization_of(settings), None
        weight_bytes = program.num_bytes(quantization)
        if isinstance(chosen, NativeKernels):
            library, store = Path(chosen.library._name), None
            if weights and (name := weights.expected_name(library, weight_bytes)):
                shared = SharedMemory(name, weight_bytes)
                store = partial(weights.map, self.slot, library)
            chosen = partial(NativeModel, chosen.library, quantization=quantization, store=store)
        self._build: Build = chosen
        num_ranks_here = len(Topology.of(settings).here)
        self.cores = cores or share_cores(self.slot, settings.threads, num_ranks_here)
        self.max_blocks = reserve_blocks(
            self.slot, settings, layout, max_positions, weight_bytes + extra_bytes, shared, spec
        )

    def load(self, num_blocks: int) -> tuple[Executor, KvMemory]:
        memory = KvMemory(self._layout, num_blocks)
        self.slot.keep_for(memory)
        return self._build(self._program, memory, self.cores), memory


def share_cores(slot: HostSlot, threads: int | None, num_ranks_here: int = 1) -> CoreShare:
    """With `--threads`, a worker always uses that many, and other workers make room for it.

    The ranks of one worker compute at the same time, so each is capped at an even share.
    """
    busy_until_ns, is_prefilling = np.frombuffer(slot.map_core_table(), np.int64).reshape(2, -1)
    number, num_cores = slot.number % len(busy_until_ns), resources.count_cores()
    most = max((threads or num_cores) // num_ranks_here, 1)
    return CoreShare(busy_until_ns, is_prefilling, number, num_cores, most if threads else 1, most)


def _choose_kernels(settings: EngineSection) -> tuple[KernelInfo, NativeKernels | Build]:
    quantization = quantization_of(settings)
    if settings.kernels == "triton":
        return _interpreted(quantization)
    needs_native = f"--quantization {quantization} needs the native kernels"
    warning = None
    if settings.kernels != "torch":
        try:
            native = choose_kernels(settings.instruction_set)
        except NativeUnavailable as error:
            if settings.kernels == "native" or settings.instruction_set != "auto":
                raise SettingsError(
                    f"{error}; leave --kernels and --instruction-set on auto"
                ) from error
            remedy = "install a C++20 compiler, then install Baton again"
            if quantization:
                raise SettingsError(f"{needs_native}, but {error}; {remedy}") from error
            warning = f"on the slow path (PyTorch), because {error}; {remedy}"
        else:
            warning = "; ".join(native.passed_over) or None
            return KernelInfo("native", native.instruction_set, warning), native

    if quantization:
        raise SettingsError(f"{needs_native}; leave --kernels on auto")
    with needs_torch("a worker without the native kernels"):
        from baton.kernels.reference import ReferenceModel
    return KernelInfo("torch", warning=warning), ReferenceModel


def _interpreted(quantization: Quantization | None) -> tuple[KernelInfo, Build]:
    if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        raise SettingsError(
            "--kernels triton needs a GPU, and none is in use; leave --kernels on auto, "
            "or install triton and set TRITON_INTERPRET=1 to test them slowly on the CPU"
        )
    with needs_torch("--kernels triton"):
        from baton.kernels.triton.model import TritonModel

    kernels = KernelInfo("triton", warning="in Triton's interpreter, which is only fit for tests")
    return kernels, lambda program, memory, _: TritonModel(
        program, memory, quantization=quantization
    )
