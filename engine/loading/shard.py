"""One rank's part of a model, from the settings to the loaded weights. Often it is the whole."""

from collections.abc import Callable
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.loading.cores import share_cores
from baton.engine.loading.devices import gpus_for
from baton.engine.loading.kernel_choice import kernels_for, quantization_of
from baton.engine.loading.sizing import count_gpu_blocks, plan_layout, reserve_blocks
from baton.engine.models.family import Architecture
from baton.engine.ranks.topology import Topology
from baton.kernels.cores import CoreShare
from baton.kernels.layout import BlockMemory, KvMemory
from baton.kernels.model import Model
from baton.kernels.sharding import shard_of
from baton.runtime.cards import PROTOCOL_VERSION
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.locate import ModelFiles
from baton.runtime.settings.commands import EngineSettings


class Shard:
    """Making one refuses what is wrong or will not fit. Only for a GPU does it load the weights."""

    def __init__(
        self,
        settings: EngineSettings,
        files: ModelFiles,
        architecture: Architecture,
        rank: int,
        on_progress: Callable[[float], object],
    ) -> None:
        topology, self._whole_spec = Topology.of(settings), architecture.spec
        self.split, self.place = topology.split, topology.split.place(rank)
        gpus = gpus_for(settings, len(topology.here))
        self.gpu = gpus[topology.here.index(rank)] if gpus else None
        self._checkpoint = Checkpoint(files, architecture.scheme, settings.dtype, on_progress)
        whole, quantization = architecture.weights(self._checkpoint), quantization_of(settings)
        spec, weights = shard_of(architecture.spec, whole, self.split, self.place)
        self._layout = plan_layout(settings, architecture.spec).held_at(self.split, self.place)

        forms = {each.form for each in whole.matrices()}
        names = "+".join(sorted({f if isinstance(f, str) else f"{f.bits}-bit" for f in forms}))
        self.held_as = f"{quantization} of {names}" if quantization else names

        layout, max_positions, copies = self._layout, architecture.max_positions, self.split.copies
        self.load: Callable[[int], tuple[Model[Any], BlockMemory]]  # Takes the number of blocks.
        self.synchronize: Callable[[], None] | None = None
        self.slot: HostSlot | None = None
        self.cores: CoreShare | None = None
        if self.gpu is not None:
            from baton.engine.loading.on_gpu import OnGpu  # With torch and Triton.

            on_gpu = OnGpu(settings, self.gpu, spec, weights, layout, max_positions)
            self.kernels, self.load = on_gpu.kernels, on_gpu.load
            self.synchronize = on_gpu.synchronize
            self.most_blocks = count_gpu_blocks(settings, layout, on_gpu.room, copies)
            return
        self.kernels, build = kernels_for(settings)
        self.slot = slot = HostSlot()
        weight_bytes = weights.num_bytes(quantization)
        self.cores = cores = share_cores(slot, settings.threads, len(topology.here))
        self.most_blocks = reserve_blocks(
            slot, settings, layout, max_positions, weight_bytes, len(topology.here), copies
        )

        def load(num_blocks: int) -> tuple[Model[Any], BlockMemory]:
            memory = KvMemory(layout, num_blocks)
            slot.keep_for(memory)
            return build(spec, weights, memory, cores), memory

        self.load = load

    @property
    def agreed(self) -> dict[str, str]:
        """What every rank of a worker must have the same."""
        return {
            "Baton's protocol": str(PROTOCOL_VERSION),
            "the split": str(self.split),
            "the model's config": digest(self._whole_spec),
            "the weights' type": self.held_as,
            "--dtype": self._layout.dtype,
            "--block-size": str(self._layout.block_size),
            "--kernels": self.kernels.name,
        }

    def digest(self) -> str:
        """Of the whole model, which it reads. So it is the same however the model is split."""
        return digest(self._checkpoint.tensors.digest(), replace(self._whole_spec, rope=None))


def digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()
