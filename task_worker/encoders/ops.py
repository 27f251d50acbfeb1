"""The heavy operations of an encoder, so that one model runs with torch or without it."""

from typing import Protocol

import numpy as np

Array = np.typing.NDArray[np.float32]
Pair = tuple[Array, Array]  # A weight and its bias.


class Ops(Protocol):
    """Activations are named as in the model's config, for example "gelu" or "Sigmoid"."""

    name: str
    num_threads: int  # May change between calls, but never above its initial value.

    def linear(self, rows: Array, layer: Pair, activation: str = "Identity") -> Array: ...

    def add_norm(self, rows: Array, residual: Array, norm: Pair, eps: float) -> Array:
        """Layer norm of the sum. `rows` may be overwritten."""

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        """All are [input, head, token, channel]. Gives a row for each query, with all its heads."""
