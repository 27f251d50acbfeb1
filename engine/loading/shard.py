"""One rank's shard of a model. On a worker with one rank, that is the whole model."""

from collections.abc import Callable
from hashlib import blake2b

from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.loading.devices import gpus_for, keeps_fp8, quantization_of
from baton.engine.loading.mtp import MtpHead
from baton.engine.loading.on_cpu import CpuLoader
from baton.engine.loading.shared_weights import SharedWeights
from baton.engine.loading.sizing import for_kernels, layout_for, spec_for
from baton.engine.models.architecture import Architecture
from baton.engine.models.dummy_weights import dummy_dtype
from baton.engine.ranks.topology import Topology
from baton.kernels.cores import CoreShare
from baton.kernels.sharding import shard_of
from baton.runtime.cards import PROTOCOL_VERSION
from baton.runtime.model_files.locate import ModelFiles
from baton.runtime.settings.commands import EngineSettings

# Raise this when quantized products round differently, so that KV from before is not reused.
# Each product quantizes its inputs, so a change in a last bit grows to a whole code.
_QUANTIZED_ARITHMETIC_VERSION = 2


class Shard:
    """Checks the weights against the config and the memory.

    The ranks then agree on a pool of at most `loader.max_blocks`, and call `loader.load`.
    """

    def __init__(
        self,
        settings: EngineSettings,
        files: ModelFiles,
        architecture: Architecture,
        rank: int,
        on_progress: Callable[[float], object],
        cores: CoreShare | None = None,
        with_mtp: bool = False,
    ) -> None:
        topology = Topology.of(settings)
        self.split, self.coords = topology.split, topology.split.coords(rank)
        gpus = gpus_for(settings, len(topology.here))
        self.gpu = gpus[topology.here.index(rank)] if gpus else None
        checkpoint, quantization = None, quantization_of(settings)
        method, has_fp8 = architecture.quant_method, keeps_fp8(settings, self.gpu)
        if settings.load_format == "dummy":
            whole = architecture.dummy_program(dummy_dtype(files, settings.dtype), has_fp8)
        else:
            checkpoint = Checkpoint(files, method, settings.dtype, on_progress, has_fp8)
            whole = architecture.program(checkpoint)
        self._description, self._rope_tables = whole.describe(), whole.rope_tables
        program = shard_of(whole, self.split, self.coords)
        layout = for_kernels(
            settings, layout_for(settings, whole, architecture.config.max_positions)
        )
        self._layout = layout.shard(self.split, self.coords)
        if layout.windowed:  # Its blocks lack these layers.
            self._description += f" without {sorted(layout.windowed)}"
        self.mtp, extra_bytes = None, 0
        if with_mtp:
            program, kv_dtype = program.keeping_hidden(), self._layout.dtype
            self.mtp = MtpHead.find(settings, files, architecture, whole, program, kv_dtype)
            extra_bytes = self.mtp.num_bytes

        forms = {each.form for each in whole.matrices()}
        names = "+".join(sorted(set(map(str, forms))))
        self.weights_type = f"{quantization} of {names}" if quantization else names
        self.arithmetic = self.weights_type  # How a fingerprint names the products.
        if quantization or not all(isinstance(form, str) for form in forms):
            self.arithmetic += f" v{_QUANTIZED_ARITHMETIC_VERSION}"

        config = architecture.config.model_dump(exclude={"source", "max_model_len"})
        reading = config, architecture.quant_method, settings.dtype, quantization
        part = self.split.tensor, self.split.pipeline, self.coords.tp_rank, self.coords.pp_rank
        self._weights = None
        if checkpoint:
            recipe = reading, part, program.describe()
            self._weights = SharedWeights(settings, checkpoint.tensors, recipe, on_progress)

        sizes = self._layout, spec_for(settings, layout), architecture.config.max_positions
        arguments = settings, program, *sizes
        if self.gpu is not None:
            from baton.engine.loading.on_gpu import GpuLoader  # It imports torch and Triton.

            if self._weights and rank == topology.here.start:  # The others need no digest.
                self._weights.start_hashing()
            self.loader: GpuLoader | CpuLoader = GpuLoader(*arguments, self.gpu, extra_bytes)
        else:
            self.loader = CpuLoader(*arguments, self._weights, cores, extra_bytes)

    @property
    def shared_config(self) -> dict[str, str]:
        """What must be equal on all ranks of a worker, under the names that errors use."""
        return {
            "Baton's protocol": str(PROTOCOL_VERSION),
            "the split": str(self.split),
            "the model's config": digest(self._description, self._rope_tables),
            "the weights' type": self.arithmetic,
            "the KV type (--kv-cache-dtype, or else --dtype)": self._layout.dtype,
            "--block-size": str(self._layout.block_size),
            "--kernels": self.loader.kernels.name,
        }

    def digest(self) -> str:
        """Read and hash the whole model, so that the result does not depend on the split."""
        if not self._weights:
            return f"dummy-{digest(self._description)}"
        return digest(self._weights.source_digest, self._description)


def digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()
