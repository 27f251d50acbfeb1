"""A model's weights, named by their role in a layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton.kernels.matrices import Matrix
from baton.kernels.spec import Quantization, Tensor


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None

    def take(self, outputs: NDArray[np.integer]) -> "Linear":
        return Linear(self.weight.take(outputs), None if self.bias is None else self.bias[outputs])


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: Norm | None
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: Norm | None
    gate: Linear | None  # The MLP is `down(act(gate) * up)`, or without it `down(act(up))`.
    up: Linear
    down: Linear
    query_norm: Norm | None = None  # Applied to each head, before RoPE.
    key_norm: Norm | None = None

    def linears(self) -> list[Linear]:
        parts = self.query, self.key, self.value, self.output, self.gate, self.up, self.down
        return [part for part in parts if part]


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: Matrix | None  # None in later pipeline stages.
    layers: Sequence[LayerWeights]
    final_norm: Norm | None
    head: Matrix | None = None  # None if it is tied to the embedding.
    positions: Matrix | None = None  # A row for each position, added to a token's embedding.

    def matrices(self) -> list[Matrix]:
        inner = (linear.weight for layer in self.layers for linear in layer.linears())
        return [each for each in (self.embedding, *inner, self.head, self.positions) if each]

    def num_bytes(self, quantization: Quantization | None) -> int:
        """The memory that the native kernels need, ignoring norms and biases."""
        return sum(matrix.num_bytes(quantization) for matrix in self.matrices())
