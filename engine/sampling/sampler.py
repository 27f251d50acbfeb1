"""Samples from logits, and checks proposals. A row's token never depends on the other rows."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from baton.engine.backend import Sampled, SamplingInput
from baton.kernels.dtypes import Floats
from baton.kernels.model import Model
from baton.kernels.sampling import Penalties, RowSampling

if TYPE_CHECKING:
    from baton.kernels.triton.logits import TensorLogits

_GREEDY_BELOW = 1e-5


class PendingTokens(Protocol):
    """A step's sampling, which a GPU may not have finished."""

    @property
    def tokens(self) -> Any:
        """Each input's next token, as a tensor on a GPU, provided that no input has proposals.

        Where the logits were not finite, it is some valid id.
        """

    def result(self) -> Sampled:
        """Wait for this step alone, even if it has no inputs. Call it once, in the steps' order."""


@dataclass(frozen=True, slots=True)
class _Finished:
    tokens: Any
    sampled: Sampled

    def result(self) -> Sampled:
        return self.sampled


def start_sampling(
    model: Model,
    logits: Floats,
    batch: Sequence[SamplingInput],
    suppressed_ids: Sequence[int] = (),
    fed: Any = None,
) -> PendingTokens:
    """`fed` is the `tokens` of the step before, which each input's `token_source` indexes."""
    batch = [inputs.with_fed_token(fed) for inputs in batch]
    sampled = sample(model, logits, batch, suppressed_ids)
    tokens = np.array([each[0] or 0 for each in sampled], np.int32)
    if isinstance(logits, np.ndarray):
        return _Finished(tokens, sampled)
    return _Finished(logits.tensor.new_tensor(tokens).int(), sampled)


def sample(
    model: Model, logits: Floats, batch: Sequence[SamplingInput], suppressed_ids: Sequence[int] = ()
) -> list[list[int | None]]:
    """Each input has a row for its next token, and one after each of its proposals.

    A row is sampled only once all proposals before it have been accepted. Penalties, grammars and
    logprobs therefore never see a rejected token.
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
    if isinstance(logits, np.ndarray):
        _process(logits, batch, suppressed_ids)
    else:
        _process_on_device(logits, batch, suppressed_ids)
    tokens = model.sample(logits, [_row_sampling(inputs) for inputs in batch])
    pairs = zip(tokens, batch, strict=True)
    return [None if token is None else inputs.accept(token) for token, inputs in pairs]


def random_key(inputs: SamplingInput) -> int:
    """64 bits that depend only on the seed, the choice and the position."""
    key = struct.pack("<3Q", inputs.sampling.seed, inputs.sampling.choice, len(inputs.tokens))
    return int.from_bytes(blake2b(key, digest_size=8).digest(), "little")


def _row_sampling(inputs: SamplingInput) -> RowSampling:
    sampling = inputs.sampling
    temperature = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0
    key = random_key(inputs)
    return RowSampling(key, temperature, sampling.top_p, sampling.min_p, sampling.top_k)


def _process(logits: Floats, batch: Sequence[SamplingInput], suppressed_ids: Sequence[int]) -> None:
    for row, inputs in zip(logits, batch, strict=True):
        if processor := inputs.logits_processor:
            processor.save_raw_logits(row)
        if suppressed_ids:
            row[list(suppressed_ids)] = -np.inf
        _penalize(row, inputs)
        if processor:
            processor.apply(row)


def _process_on_device(
    logits: "TensorLogits", batch: Sequence[SamplingInput], suppressed_ids: Sequence[int]
) -> None:
    """Only rows that have a logits processor are copied to the host."""
    if host_rows := [row for row, inputs in enumerate(batch) if inputs.logits_processor]:
        fetched = np.asarray(logits[host_rows])
        _process(fetched, [batch[row] for row in host_rows], suppressed_ids)
        logits[host_rows] = fetched
    if suppressed_ids:
        logits.suppress(suppressed_ids)
    penalties = [
        _penalties(row, inputs, logits.shape[1])
        for row, inputs in enumerate(batch)
        if not inputs.logits_processor and _is_penalized(inputs)
    ]
    if penalties:
        logits.penalize(Penalties(*map(np.concatenate, zip(*penalties, strict=True))))


def _is_penalized(inputs: SamplingInput) -> bool:
    sampling = inputs.sampling
    subtracts = sampling.presence_penalty or sampling.frequency_penalty
    return bool(subtracts or sampling.repetition_penalty != 1)


def _penalties(row: int, inputs: SamplingInput, num_tokens: int) -> Penalties:
    """The same penalties as `_penalize`, as arrays that a device can apply."""
    sampling, known = inputs.sampling, np.array(inputs.tokens, np.int64)
    generated = known[inputs.num_prompt_tokens :]
    generated = generated[generated < num_tokens]
    seen = np.unique(known[known < num_tokens] if sampling.repetition_penalty != 1 else generated)
    counts = np.bincount(seen.searchsorted(generated), minlength=len(seen))
    terms = sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
    factors = np.full(len(seen), sampling.repetition_penalty, np.float32)
    return Penalties(np.full_like(seen, row), seen, factors, terms.astype(np.float32))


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
