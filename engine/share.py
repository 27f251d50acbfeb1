"""One rank's part of a model, from the settings to the loaded weights. Often it is the whole."""

from collections.abc import Callable
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.kernel_choice import kernels_for, quantization_of
from baton.engine.models.family import Architecture
from baton.engine.ranks.topology import Topology
from baton.engine.sizing import count_blocks, plan_layout
from baton.kernels.layout import KvMemory
from baton.kernels.model import Model
from baton.kernels.shares import share_of
from baton.runtime import machine
from baton.runtime.cards import PROTOCOL_VERSION
from baton.runtime.model_files import ModelFiles
from baton.runtime.settings import Settings


class Share:
    """Making one reads no matrix, and refuses what is wrong or will not fit."""

    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        architecture: Architecture,
        rank: int,
        on_progress: Callable[[float], object],
    ) -> None:
        topology, self._whole_spec = Topology.of(settings), architecture.spec
        self.split, self.place = topology.split, topology.split.place(rank)
        self.kernels, self._build = kernels_for(settings)
        self._checkpoint = Checkpoint(files, architecture.scheme, settings.dtype, on_progress)
        whole, quantization = architecture.weights(self._checkpoint), quantization_of(settings)
        self._spec, self._weights = share_of(architecture.spec, whole, self.split, self.place)
        self._layout = plan_layout(settings, architecture.spec).held_at(self.split, self.place)
        self._threads = max((settings.threads or machine.count_cores()) // len(topology.here), 1)

        forms = {each.form for each in whole.matrices()}
        names = "+".join(sorted({f if isinstance(f, str) else f"{f.bits}-bit" for f in forms}))
        self.held_as = f"{quantization} of {names}" if quantization else names
        self.most_blocks = count_blocks(
            settings,
            self._layout,
            architecture.max_positions,
            self._weights.num_bytes(quantization),
            machine.memory_bytes() // len(topology.here),
            self.split.copies,
        )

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

    def load(self, num_blocks: int) -> tuple[Model[Any], KvMemory]:
        memory = KvMemory(self._layout, num_blocks)
        return self._build(self._spec, self._weights, memory, self._threads), memory

    def digest(self) -> str:
        """Of the whole model, which it reads. So it is the same however the model is split."""
        return digest(self._checkpoint.tensors.digest(), replace(self._whole_spec, rope=None))


def digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()
