"""The back end that really computes: a model on some kernels, then the sampler."""

from dataclasses import dataclass
from typing import Any

from baton.engine.backend import Step
from baton.engine.sampler import sample
from baton.kernels.layout import KvMemory
from baton.kernels.model import Batch, Model, forward


@dataclass(slots=True)
class ModelBackend:
    model: Model[Any]
    memory: KvMemory
    num_token_ids: int  # A model may have spare rows past its tokenizer's last id.

    def run(self, step: Step) -> list[int | None]:
        logits = forward(self.model, Batch.of(step.spans))[:, : self.num_token_ids]
        return [sample(row, draw) for row, draw in zip(logits, step.draws, strict=True)]
