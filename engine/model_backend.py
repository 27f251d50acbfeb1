"""The real back end: it runs the model's forward pass, and then the sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from baton.engine.backend import Sampled, Step
from baton.engine.calibration import StepLimits, calibration_steps, gpu_calibration_steps
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.sampling.rows import LogitRows
from baton.engine.sampling.sampler import start_sampling
from baton.kernels.dtypes import Floats
from baton.kernels.layout import BlockMemory
from baton.kernels.model import Batch, Model, ScheduledChunk
from baton.runtime.errors import RankLost, one_line
from baton.runtime.timing import StepWork, now_ms

# A prediction head that was not used for longer than this starts again from the reply's tail.
_KEPT_HIDDEN_STATES = 256


@dataclass
class ModelBackend:
    model: Model
    memory: BlockMemory
    ranks: RankGroup
    num_token_ids: int  # The tokenizer's. A model's vocabulary may be padded beyond that.
    max_positions: int = 2**30
    synchronize: Callable[[], None] | None = None  # Set on a GPU, where it waits for queued work.
    expert_share: float = 0.0
    gpu_limits: StepLimits | None = None  # Set on a GPU, which is calibrated up to them.
    suppressed_ids: Sequence[int] = ()  # These are never sampled.
    read_hidden_states: Callable[[], Floats] | None = None  # Set if they are to be recorded.
    runs_ahead: bool = False
    waited_ms: float = field(default=0.0, init=False)
    _following_logits: Floats | None = field(default=None, init=False)

    @property
    def progress(self) -> int:
        return self.model.progress + self.ranks.progress

    def calibrate(self) -> list[tuple[StepWork, float]]:
        sizes, counts = (self.max_positions, self.num_token_ids), self.ranks.page_counts
        if not self.gpu_limits:
            steps = calibration_steps(self.memory, *sizes, self.expert_share > 0, counts)
            self._time_ms(steps[0])  # It warms up.
            return [(step.work(), self._time_ms(step)) for step in steps]
        # The first step of each size may compile kernels, which no request should wait for.
        steps = gpu_calibration_steps(self.memory, self.gpu_limits, *sizes, counts)
        return [(step.work(), min(self._time_ms(step), self._time_ms(step))) for step in steps]

    def _time_ms(self, step: Step) -> float:
        began_ms = now_ms()
        self.ranks.broadcast_step(step.chunks)
        self.run(step)
        return now_ms() - began_ms

    def run(self, step: Step) -> Sampled:
        try:
            logits, self._following_logits = self._following_logits, None
            if logits is None or not step.is_queued:
                logits = self._forward(step.chunks)
            inputs, rows = step.sampling_inputs, LogitRows.of(step)
            pending = start_sampling(self.model, logits, inputs, self.suppressed_ids, rows)
            if step.following:
                self._following_logits = self._forward(step.following, pending.tokens)
            queued_ms = now_ms()
            sampled = pending.result()
            self.waited_ms = now_ms() - queued_ms
            if self.read_hidden_states and sampled:
                _record_hidden_states(step, sampled, self.read_hidden_states())
            return sampled
        except RankLost:
            raise
        except Exception:
            try:  # After a fault such as an illegal memory access, every call to a GPU fails.
                if self.synchronize:
                    self.synchronize()
            except RuntimeError as error:
                raise RankLost(f"the GPU has failed: {one_line(error)}") from error
            raise

    def _forward(self, chunks: Sequence[ScheduledChunk], sampled: Any = None) -> Floats:
        try:
            return self.model.forward(Batch.of(chunks, sampled))[:, : self.num_token_ids]
        except Exception as error:
            if self.ranks.split.num_ranks > 1:  # The ranks are now out of sync.
                raise self.ranks.explain(RankLost(f"rank 0 failed: {one_line(error)}")) from error
            raise


def _record_hidden_states(step: Step, sampled: Sampled, rows: Floats) -> None:
    """`rows` has one for each row of logits. Those after a rejected proposal are left out."""
    all_ends = accumulate(chunk.num_logit_rows for chunk in step.chunks)
    ends = (end for chunk, end in zip(step.chunks, all_ends, strict=True) if chunk.wants_logits)
    for inputs, tokens, end in zip(step.sampling_inputs, sampled, ends, strict=True):
        if (kept := inputs.hidden_states) is not None:
            own = rows[end - 1 - len(inputs.proposals) :][: len(tokens)]
            for index, row in enumerate(own, len(inputs.tokens)):
                kept[index] = row.tobytes()
                kept.pop(index - _KEPT_HIDDEN_STATES, None)
