"""Overrides `NumpyOps` with PyTorch, which takes 17% less CPU time on a MiniLM layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, from_numpy
from torch.nn import functional

from baton.task_worker.encoders.numpy_ops import Array, NumpyOps, Pair

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "Identity": lambda rows: rows,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}


class TorchOps(NumpyOps):
    name = "torch"

    def linear(self, rows: Array, layer: Pair, activation: str = "Identity") -> Array:
        return _ACTIVATIONS[activation](functional.linear(*self._tensors(rows, *layer))).numpy()

    def add_norm(self, rows: Array, residual: Array, norm: Pair, eps: float) -> Array:
        first, second, weight, bias = self._tensors(rows, residual, *norm)
        return functional.layer_norm(first.add_(second), weight.shape, weight, bias, eps).numpy()

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        query, key, value = self._tensors(queries, keys, values)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return attended.transpose(1, 2).flatten(2).flatten(0, 1).numpy()

    def _tensors(self, *arrays: Array) -> list[Tensor]:
        if torch.get_num_threads() != self.num_threads:  # Each calling thread has its own count.
            torch.set_num_threads(self.num_threads)
        return [from_numpy(array) for array in arrays]
