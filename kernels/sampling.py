"""Samples a token from one row of logits, in NumPy. The C++ and GPU samplers must match this.

Each token draws an exponential waiting time, and the highest weight per time wins. This is the
Gumbel-max trick. Unlike a point in the cumulative weights, it gives the same token for most
similar distributions, so a draft model with the same randomness usually agrees with its target.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from baton.kernels.dtypes import Floats

LEAST_EXPONENT = -60
_WORD = 2**32 - 1
_Words = TypeVar("_Words", bound=Any)


class RowSampling(NamedTuple):
    """The options for one row. Temperature, top-k, top-p and min-p apply in that order."""

    key: int  # 64 random bits, from which each token's waiting time follows.
    temperature: float  # 0 is greedy.
    top_p: float
    min_p: float
    top_k: int  # 0 keeps all.


GREEDY = RowSampling(0, 0, 1, 0, 0)


def sample_row(logits: Floats, params: RowSampling) -> int | None:
    """Return None if the logits are not finite, or if `params` keeps no token."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return None
    if params.temperature == 0:
        return best

    weights = logits - logits[best]
    least = -np.inf
    if 0 < params.top_k < len(weights):
        least = np.partition(weights, -params.top_k)[-params.top_k]
    # This floor avoids subnormal numbers, which are slow. Tokens below it could never be sampled.
    kept = weights >= max(least, LEAST_EXPONENT * params.temperature)
    weights = np.exp(np.maximum(weights / np.float32(params.temperature), LEAST_EXPONENT)) * kept
    if params.top_p < 1 or params.min_p > 0:  # The likeliest token has a weight of 1.
        weights *= weights >= np.float32(max(_nucleus_floor(weights, params.top_p), params.min_p))
    if not len(tokens := np.flatnonzero(weights)):
        return None
    words = random_words(tokens, params.key & _WORD, params.key >> 32)
    return int(tokens[(weights[tokens] / -np.log1p(-(words + 0.5) / 2**32)).argmax()])


def random_words(tokens: _Words, low_key: Any, high_key: Any) -> _Words:
    """32 random bits for each token id, in an array or a tensor of int64."""
    words = tokens
    for key in low_key, high_key:
        words = words ^ key
        for shift, factor in (16, 0x21F0AAAD), (15, 0x735A2D97):
            words = (words ^ words >> shift) * factor & _WORD
        words = words ^ words >> 15
    return words


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The smallest weight in the smallest set of tokens that holds `top_p` of the total."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # Lighter tokens together weigh less than 1 - top_p, so they need not be sorted.
    heaviest = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = int(heaviest.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(heaviest[min(last, len(heaviest) - 1)])
