"""Samples from logits in the host's memory, which it changes in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from baton.engine.backend import Sampled, SamplingInput
from baton.engine.sampling.rows import LogitRows, row_sampling
from baton.kernels.dtypes import Floats, Indices
from baton.kernels.model import Model


@dataclass(frozen=True, slots=True)
class HostTokens:
    _sampled: Sampled

    @property
    def tokens(self) -> Indices:
        return np.array([each[0] or 0 for each in self._sampled], np.int32)

    def result(self) -> Sampled:
        return self._sampled


def sample_on_host(
    model: Model,
    logits: Floats,
    batch: Sequence[SamplingInput],
    suppressed_ids: Sequence[int],
    rows: LogitRows | None,
) -> HostTokens:
    if rows:
        for processor, own, start in rows.scored:
            processor.score_prompt(logits[own.start : own.stop], start)
        logits = logits[list(rows.sampled)]
    return HostTokens(_sample(model, logits, batch, suppressed_ids))


def _sample(
    model: Model, logits: Floats, batch: Sequence[SamplingInput], suppressed_ids: Sequence[int]
) -> list[list[int | None]]:
    """A row is sampled only once all proposals before it have been accepted.

    Penalties, grammars and logprobs therefore never see a rejected token.
    """
    if logits.shape[0] == len(batch):
        return [[token] for token in _sample_rows(model, logits, batch, suppressed_ids)]
    sampled: list[list[int | None]] = [[] for _ in batch]
    first_rows = list(accumulate((1 + len(inputs.proposals) for inputs in batch), initial=0))
    pending = dict(enumerate(batch))
    while pending:
        rows = [first_rows[index] + len(sampled[index]) for index in pending]
        tokens = _sample_rows(model, logits[rows], list(pending.values()), suppressed_ids)
        for index, token in zip(list(pending), tokens, strict=True):
            sampled[index].append(token)
            inputs = pending.pop(index)
            if inputs.proposals and inputs.proposals[0] == token:
                pending[index] = inputs.after_proposal()
    return sampled


def _sample_rows(
    model: Model, logits: Floats, batch: Sequence[SamplingInput], suppressed_ids: Sequence[int]
) -> list[int | None]:
    """Apply penalties and logits processors in place, and sample. None if a row is not finite."""
    for row, inputs in zip(logits, batch, strict=True):
        if processor := inputs.logits_processor:
            processor.save_raw_logits(row)
        if suppressed_ids:
            row[list(suppressed_ids)] = -np.inf
        _penalize(row, inputs)
        if processor:
            processor.apply(row)
    tokens = model.sample(logits, [row_sampling(inputs) for inputs in batch])
    pairs = zip(tokens, batch, strict=True)
    return [None if token is None else inputs.accept(token) for token, inputs in pairs]


def _penalize(logits: Floats, inputs: SamplingInput) -> None:
    """The repetition penalty counts the prompt, as in transformers. OpenAI's two do not."""
    sampling = inputs.sampling
    if sampling.repetition_penalty != 1:
        seen = np.array(inputs.tokens)
        seen = seen[seen < len(logits)]
        scores, penalty = logits[seen], sampling.repetition_penalty
        logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        generated = np.array(inputs.tokens[inputs.num_prompt_tokens :], np.intp)
        # A draft may have fewer logits than the model that generated these.
        seen, counts = np.unique(generated[generated < len(logits)], return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
