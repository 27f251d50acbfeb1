"""Samples a token from one row of logits, in NumPy. The C++ and GPU samplers must match this."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.kernels.dtypes import Floats

LEAST_EXPONENT = -60


class RowSampling(NamedTuple):
    """The options for one row. Temperature, top-k, top-p and min-p apply in that order."""

    fraction: float  # The random number in [0, 1), which picks a point in the cumulative weights.
    temperature: float  # 0 is greedy.
    top_p: float
    min_p: float
    top_k: int  # 0 keeps all.


class Penalties(NamedTuple):
    """Each entry divides a positive logit by its factor, or else multiplies, then subtracts."""

    rows: NDArray[np.int64]
    tokens: NDArray[np.int64]
    factors: Floats
    terms: Floats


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
    ends = weights.cumsum(dtype=np.float64)
    if not ends[-1] > 0:
        return None
    return int(ends.searchsorted(min(params.fraction, 1 - 2**-52) * ends[-1], side="right"))


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The smallest weight in the smallest set of tokens that holds `top_p` of the total."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # Lighter tokens together weigh less than 1 - top_p, so they need not be sorted.
    heaviest = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = int(heaviest.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(heaviest[min(last, len(heaviest) - 1)])
