"""An encoder's operations in NumPy, for installs without torch.

Baton limits NumPy's BLAS to one thread. NumPy releases the GIL, so each operation is split over a
thread pool here.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

Array = np.typing.NDArray[np.float32]
Pair = tuple[Array, Array]  # A weight and its bias.

_PART_ITEMS = 1 << 17  # Small enough to stay in the CPU cache over an activation's several passes.
_MIN_ROWS = 64  # With fewer rows, a matmul is bound by reading the weights.
# Formula 7.1.26 of Abramowitz and Stegun, which gives erf to 1.5e-7. NumPy has none.
_ERF_SCALE = 0.3275911
_ERF_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def _gelu(rows: Array) -> Array:
    size = np.abs(rows)
    step = 1 / (1 + size * (_ERF_SCALE / math.sqrt(2)))
    tail = step * (_ERF_TERMS[0] / 2)  # This becomes the normal distribution's mass beyond `size`.
    for term in _ERF_TERMS[1:]:
        tail += term / 2
        tail *= step
    tail *= np.exp(size * size * -0.5)
    return np.asarray(np.maximum(rows, 0) - size * tail, np.float32)


def _gelu_tanh(rows: Array) -> Array:
    inner = math.sqrt(2 / math.pi) * rows * (1 + 0.044715 * rows * rows)
    return np.asarray(rows / 2 * (1 + np.tanh(inner)), np.float32)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "relu": lambda rows: np.maximum(rows, 0),
    "Identity": lambda rows: rows,
    "Sigmoid": lambda rows: np.exp(-np.logaddexp(0, -rows)),
    "Tanh": np.tanh,
}


class NumpyOps:
    name = "numpy"

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads  # It may change between calls, but never exceeds this.
        self._threads = ThreadPoolExecutor(num_threads, "encoder")

    def linear(self, rows: Array, layer: Pair, activation: str = "Identity") -> Array:
        weight, bias = layer
        result = np.empty((len(rows), len(weight)), np.float32)

        def multiply(part: slice) -> None:
            np.matmul(rows[part], weight.T, out=result[part])

        def finish(part: slice) -> None:
            result[part] = _ACTIVATIONS[activation](result[part] + bias)

        self._in_parts(multiply, len(rows), max(-(-len(rows) // self.num_threads), _MIN_ROWS))
        self._in_parts(finish, len(rows), _PART_ITEMS // len(weight))
        return result

    def add_norm(self, rows: Array, residual: Array, norm: Pair, eps: float) -> Array:
        """The layer norm of the sum. It overwrites `rows`."""

        def normalize(part: slice) -> None:
            total = rows[part] + residual[part]
            total -= total.mean(1, keepdims=True)
            total /= np.sqrt(np.square(total).mean(1, keepdims=True) + eps)
            rows[part] = total * norm[0] + norm[1]

        self._in_parts(normalize, len(rows), _PART_ITEMS // rows.shape[1])
        return rows

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        """All are [input, head, token, channel]. Returns a row for each query, with all heads."""
        num_inputs, num_heads, length, size = queries.shape
        result = np.empty((num_inputs, length, num_heads, size), np.float32)

        def mix(heads: slice) -> None:
            scores = queries[:, heads] * size**-0.5 @ keys[:, heads].swapaxes(2, 3)
            scores -= scores.max(3, keepdims=True)
            np.exp(scores, out=scores)
            mixed = scores @ values[:, heads] / scores.sum(3, keepdims=True)
            result[:, :, heads] = mixed.swapaxes(1, 2)

        self._in_parts(mix, num_heads, _PART_ITEMS // (num_inputs * length * keys.shape[2]))
        return result.reshape(-1, num_heads * size)

    def _in_parts(self, compute: Callable[[slice], None], count: int, part_size: int) -> None:
        part_size = max(part_size, 1)
        parts = [slice(start, start + part_size) for start in range(0, count, part_size)]
        num_used = min(len(parts), self.num_threads)
        each = self._threads.map if num_used > 1 else map
        list(each(lambda first: list(map(compute, parts[first::num_used])), range(num_used)))
