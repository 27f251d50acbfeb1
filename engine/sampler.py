"""Choosing a token from one row of logits. Nothing but that row and its draw has a say."""

import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from baton.engine.backend import Draw
from baton.kernels.spec import Floats
from baton.runtime.errors import EngineError

_GREEDY_BELOW = 1e-5


def sample(logits: Floats, draw: Draw) -> int:
    """Penalties, temperature, top-k, top-p and min-p, in that order. Overwrites `logits`."""
    sampling = draw.sampling
    _penalize(logits, draw)
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise EngineError("the model's logits are not finite; check its weights and --dtype")
    if sampling.temperature < _GREEDY_BELOW:
        return best

    weights = np.exp((logits - logits[best]) / np.float32(sampling.temperature))
    tokens = np.arange(len(weights))
    if 0 < sampling.top_k < len(weights):
        least = np.partition(logits, -sampling.top_k)[-sampling.top_k]
        tokens = np.flatnonzero(logits >= least)
        weights = weights[tokens]
    if sampling.top_p < 1:
        kept = _nucleus(weights, sampling.top_p)
        tokens, weights = tokens[kept], weights[kept]
    if sampling.min_p > 0:
        kept = np.flatnonzero(weights >= sampling.min_p)  # The best token weighs 1.
        tokens, weights = tokens[kept], weights[kept]
    totals = weights.cumsum(dtype=np.float64)
    return int(tokens[totals.searchsorted(uniform(draw) * totals[-1], side="right")])


def uniform(draw: Draw) -> float:
    """A number in [0, 1) that depends only on the seed, the choice and the position."""
    key = struct.pack("<3Q", draw.sampling.seed, draw.sampling.choice, len(draw.tokens))
    return (int.from_bytes(blake2b(key, digest_size=8).digest(), "little") >> 12) / 2**52


def _penalize(logits: Floats, draw: Draw) -> None:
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


def _nucleus(weights: Floats, top_p: float) -> NDArray[np.intp]:
    """The fewest places that hold `top_p` of the weight."""
    total = weights.sum(dtype=np.float64)
    # All lighter ones together weigh less than what is left out, so they need no sorting.
    places = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    places = places[np.argsort(-weights[places], kind="stable")]
    return places[: weights[places].cumsum(dtype=np.float64).searchsorted(top_p * total) + 1]
