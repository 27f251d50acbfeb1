"""Choosing a token from one row of logits. Nothing but that row and its draw has a say."""

import struct
from hashlib import blake2b

import numpy as np

from baton.engine.backend import Draw
from baton.kernels.spec import Floats

_GREEDY_BELOW = 1e-5
_LEAST_EXPONENT = -60
_GROUP = 256


def sample(logits: Floats, draw: Draw) -> int | None:
    """Penalties, temperature, top-k, top-p and min-p, in that order. Overwrites `logits`.

    None if the logits are not finite.
    """
    sampling = draw.sampling
    _penalize(logits, draw)
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return None
    if sampling.temperature < _GREEDY_BELOW:
        return best

    weights = np.subtract(logits, logits[best], out=logits)
    least = -np.inf
    if 0 < sampling.top_k < len(weights):
        least = np.partition(weights, -sampling.top_k)[-sampling.top_k]
    # The floor keeps clear of subnormal numbers, which are slow. No draw could land below it.
    kept = weights >= max(least, _LEAST_EXPONENT * sampling.temperature)
    weights = np.exp(np.maximum(weights / np.float32(sampling.temperature), _LEAST_EXPONENT)) * kept
    if sampling.top_p < 1 or sampling.min_p > 0:  # The best token weighs 1.
        weights *= weights >= np.float32(
            max(_nucleus_floor(weights, sampling.top_p), sampling.min_p)
        )
    return _pick(weights, uniform(draw))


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


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The weight of the lightest among the fewest tokens that hold `top_p` of the total."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # All lighter ones together weigh less than what is left out, so they need no sorting.
    heaviest = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = int(heaviest.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(heaviest[min(last, len(heaviest) - 1)])


def _pick(weights: Floats, fraction: float) -> int:
    """The token at `fraction` of the total. A running sum is slow, so a group is picked first."""
    group, fraction = _locate(np.add.reduceat(weights, range(0, len(weights), _GROUP)), fraction)
    return group * _GROUP + _locate(weights[group * _GROUP :][:_GROUP], fraction)[0]


def _locate(weights: Floats, fraction: float) -> tuple[int, float]:
    """The place at `fraction` of the total, and how far into that place it is."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(fraction, 1 - 2**-52) * ends[-1]
    place = int(ends.searchsorted(point, side="right"))
    start = ends[place - 1] if place else 0.0
    return place, float((point - start) / (ends[place] - start))
