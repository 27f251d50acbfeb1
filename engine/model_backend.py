"""The back end that really computes: a model on some kernels, then the sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton.engine.backend import Step, calibration_steps
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.sampling.sampler import sample
from baton.kernels.layout import BlockMemory
from baton.kernels.model import Batch, Model, forward
from baton.kernels.spec import Floats
from baton.runtime.errors import RankLost, one_line
from baton.runtime.timing import StepWork, now_ms


@dataclass
class ModelBackend:
    model: Model[Any]
    memory: BlockMemory
    ranks: RankGroup
    num_token_ids: int  # A model may have spare rows past its tokenizer's last id.
    max_positions: int = 2**30
    synchronize: Callable[[], None] | None = None  # With a GPU.

    @property
    def progress(self) -> int:
        return self.model.num_stages_run + self.ranks.progress

    def calibrate(self) -> list[tuple[StepWork, float]]:
        steps, timed = calibration_steps(self.memory, self.max_positions), []
        for step in steps[0], *steps:  # The very first is slow, and does not count.
            began_ms = now_ms()
            self.ranks.broadcast_step(step.chunks)
            self.run(step)
            timed.append((step.work(), now_ms() - began_ms))
        return timed[1:]

    def run(self, step: Step) -> list[int | None]:
        try:
            return self._run(step)
        except RankLost:
            raise
        except Exception:
            self._check_device()
            raise

    def _check_device(self) -> None:
        """After an illegal access or a memory fault, a GPU fails every call of this process."""
        try:
            if self.synchronize:
                self.synchronize()
        except RuntimeError as error:
            raise RankLost(f"the GPU has failed: {one_line(error)}") from error

    def _run(self, step: Step) -> list[int | None]:
        try:
            logits = forward(self.model, Batch.of(step.chunks))[:, : self.num_token_ids]
        except Exception as error:
            if self.ranks.split.num_ranks > 1:  # They are out of step now, whatever the cause.
                raise self.ranks.explain(RankLost(f"rank 0 failed: {one_line(error)}")) from error
            raise
        return sample(
            self.model, _read(step, logits) if step.prompt_scorers else logits, step.sampling_inputs
        )


def _read(step: Step, logits: Floats) -> Floats:
    """Show prompts' logits to their readers. Returns the rows that are for draws."""
    drawn, end = [], 0
    for index, span in enumerate(step.chunks):
        end += span.num_logit_rows
        if reader := step.prompt_scorers.get(index):
            reader.score_prompt(np.asarray(logits[end - span.num_logit_rows : end]), span.start)
        if span.wants_logits:
            drawn.append(end - 1)
    return logits[drawn]
