"""Finds a model's multi-token prediction head, and loads it beside the model."""

from dataclasses import dataclass, replace
from typing import Self

from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.loading.devices import max_seqs, quantization_of
from baton.engine.loading.sizing import for_kernels
from baton.engine.model_backend import ModelBackend
from baton.engine.models.architecture import Architecture
from baton.engine.models.mtp import mtp_program
from baton.engine.ranks.model import RankModel
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.speculation.draft_cache import MAX_CONTEXT, MAX_SLOTS
from baton.kernels.executor import Executor
from baton.kernels.layout import KvLayout
from baton.kernels.program import Program
from baton.runtime.errors import SettingsError
from baton.runtime.model_files.locate import ModelFiles
from baton.runtime.settings.commands import EngineSettings
from baton.runtime.settings.speculation import WITHOUT_MTP


@dataclass(frozen=True, slots=True)
class MtpHead:
    """It runs whole on rank 0, which has the final hidden states and the output head."""

    program: Program
    layout: KvLayout
    num_blocks: int
    num_bytes: int  # Of its KV, and of the matrices that rank 0 would not hold without it.

    @classmethod
    def find(
        cls,
        settings: EngineSettings,
        files: ModelFiles,
        architecture: Architecture,
        whole: Program,
        shard: Program,
        kv_dtype: str,
    ) -> Self:
        """`whole` is the model's program, and `shard` is rank 0's part. No matrix is read."""
        # With an index of its own, the head's tensors stay out of the model's fingerprint.
        checkpoint = Checkpoint(files, architecture.quant_method, settings.dtype, lambda _: None)
        if not (program := mtp_program(architecture, checkpoint, whole)):
            raise SettingsError(
                f"the method mtp needs a prediction head, but the weights in {files.path} were "
                f"saved without it; {WITHOUT_MTP}"
            )
        layout = for_kernels(settings, KvLayout(program.kv_layers, settings.block_size, kv_dtype))
        slot_blocks = -(-MAX_CONTEXT // layout.block_size)
        num_blocks = slot_blocks * min(max_seqs(settings), MAX_SLOTS)
        own = set(program.matrices()) - set(shard.matrices())
        weight_bytes = sum(matrix.num_bytes(quantization_of(settings)) for matrix in own)
        return cls(program, layout, num_blocks, weight_bytes + num_blocks * layout.block_bytes)

    def load_beside(self, backend: ModelBackend) -> ModelBackend:
        """The head's back end. From now on, the model's records its hidden states."""
        executor = backend.model.executor if isinstance(backend.model, RankModel) else backend.model
        assert isinstance(executor, Executor)
        head, memory = executor.sibling(self.program, self.layout, self.num_blocks)
        backend.read_hidden_states = executor.hidden_states
        return replace(
            backend,
            model=head,
            memory=memory,
            ranks=RankGroup(self.layout, self.num_blocks),
            expert_share=self.program.expert_share,
            read_hidden_states=head.hidden_states,
        )
