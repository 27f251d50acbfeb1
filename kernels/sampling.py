"""Choosing a token from one row of logits, in NumPy: the standard for the other kernels."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.kernels.spec import Floats

LEAST_EXPONENT = -60


class RowSampling(NamedTuple):
    """Temperature, top-k, top-p and min-p apply in that order."""

    fraction: float  # In [0, 1): where in the kept tokens' total weight the choice falls.
    temperature: float  # 0 is greedy.
    top_p: float
    min_p: float
    top_k: int  # 0 keeps all.


class Penalties(NamedTuple):
    """Each names one logit, once. It is divided if positive, else multiplied, and then lowered."""

    rows: NDArray[np.int64]
    tokens: NDArray[np.int64]
    factors: Floats
    terms: Floats


class DeviceLogits(Protocol):
    """Stands for an array of logits, and is indexed like one. `np.asarray` waits and fetches it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __array__(self) -> Floats: ...

    def __getitem__(self, index: slice | tuple[slice, slice] | list[int]) -> "DeviceLogits": ...

    def __setitem__(self, rows: list[int], values: Floats) -> None: ...

    def penalize(self, penalties: Penalties) -> None: ...


def sample_row(logits: Floats, choice: RowSampling) -> int | None:
    """None if the logits are not finite, or `choice` keeps no token."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return None
    if choice.temperature == 0:
        return best

    weights = logits - logits[best]
    least = -np.inf
    if 0 < choice.top_k < len(weights):
        least = np.partition(weights, -choice.top_k)[-choice.top_k]
    # The floor keeps clear of subnormal numbers, which are slow. No draw could land below it.
    kept = weights >= max(least, LEAST_EXPONENT * choice.temperature)
    weights = np.exp(np.maximum(weights / np.float32(choice.temperature), LEAST_EXPONENT)) * kept
    if choice.top_p < 1 or choice.min_p > 0:  # The best token weighs 1.
        weights *= weights >= np.float32(max(_nucleus_floor(weights, choice.top_p), choice.min_p))
    ends = weights.cumsum(dtype=np.float64)
    if not ends[-1] > 0:
        return None
    return int(ends.searchsorted(min(choice.fraction, 1 - 2**-52) * ends[-1], side="right"))


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The weight of the lightest among the fewest tokens that hold `top_p` of the total."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # All lighter ones together weigh less than what is left out, so they need no sorting.
    heaviest = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = int(heaviest.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(heaviest[min(last, len(heaviest) - 1)])
