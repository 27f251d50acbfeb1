"""From a step's logits to its tokens. Nothing but a token's own row and draw has a say."""

import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from baton.engine.backend import SamplingInput
from baton.kernels.model import Model
from baton.kernels.sampling import DeviceLogits, Penalties, RowSampling
from baton.kernels.spec import Floats

_GREEDY_BELOW = 1e-5


def sample(
    model: Model[Any], logits: Floats, sampling_inputs: Sequence[SamplingInput]
) -> list[int | None]:
    """Penalties and then guides overwrite `logits`. None where they are not finite."""
    if isinstance(logits, np.ndarray):
        _shape(logits, sampling_inputs)
    else:
        _shape_on_device(logits, sampling_inputs)
    tokens = model.sample(logits, [_choice(draw) for draw in sampling_inputs])
    for token, draw in zip(tokens, sampling_inputs, strict=True):
        if draw.logits_processor and token is not None:
            draw.logits_processor.take(token)
    return tokens


def uniform(draw: SamplingInput) -> float:
    """A number in [0, 1) that depends only on the seed, the choice and the position."""
    key = struct.pack("<3Q", draw.sampling.seed, draw.sampling.choice, len(draw.tokens))
    return (int.from_bytes(blake2b(key, digest_size=8).digest(), "little") >> 12) / 2**52


def _choice(draw: SamplingInput) -> RowSampling:
    sampling = draw.sampling
    temperature = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0
    return RowSampling(uniform(draw), temperature, sampling.top_p, sampling.min_p, sampling.top_k)


def _shape(logits: Floats, sampling_inputs: Sequence[SamplingInput]) -> None:
    for row, draw in zip(logits, sampling_inputs, strict=True):
        if logits_processor := draw.logits_processor:
            logits_processor.see(row)
        _penalize(row, draw)
        if logits_processor:
            logits_processor.shape(row)


def _shape_on_device(logits: DeviceLogits, sampling_inputs: Sequence[SamplingInput]) -> None:
    """Only the rows that have a guide visit the host."""
    if guided := [row for row, draw in enumerate(sampling_inputs) if draw.logits_processor]:
        fetched = np.asarray(logits[guided])
        _shape(fetched, [sampling_inputs[row] for row in guided])
        logits[guided] = fetched
    penalties = [
        _penalties(row, draw, logits.shape[1])
        for row, draw in enumerate(sampling_inputs)
        if not draw.logits_processor and _is_penalized(draw)
    ]
    if penalties:
        logits.penalize(Penalties(*map(np.concatenate, zip(*penalties, strict=True))))


def _is_penalized(draw: SamplingInput) -> bool:
    sampling = draw.sampling
    is_lowered = sampling.presence_penalty or sampling.frequency_penalty
    return bool(is_lowered or sampling.repetition_penalty != 1)


def _penalties(row: int, draw: SamplingInput, num_tokens: int) -> Penalties:
    """What `_penalize` would do, as data."""
    sampling, known = draw.sampling, np.array(draw.tokens, np.int64)
    generated = known[draw.num_prompt_tokens :]
    seen = np.unique(known[known < num_tokens] if sampling.repetition_penalty != 1 else generated)
    counts = np.bincount(seen.searchsorted(generated), minlength=len(seen))
    terms = sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
    factors = np.full(len(seen), sampling.repetition_penalty, np.float32)
    return Penalties(np.full_like(seen, row), seen, factors, terms.astype(np.float32))


def _penalize(logits: Floats, draw: SamplingInput) -> None:
    """Repetition counts the prompt too, as in transformers. The other two do not, as at OpenAI."""
    sampling = draw.sampling
    if sampling.repetition_penalty != 1:
        seen = np.array(draw.tokens)
        seen = seen[seen < len(logits)]
        scores, penalty = logits[seen], sampling.repetition_penalty
        logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        generated = np.array(draw.tokens[draw.num_prompt_tokens :], np.intp)
        seen, counts = np.unique(generated, return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
