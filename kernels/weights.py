"""A model's weights, by the part that each plays."""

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
    gate: Linear | None  # With it the MLP is `down(activation(gate) * up)`, else `up` is activated.
    up: Linear
    down: Linear
    query_norm: Norm | None = None  # Over each head, before it is rotated.
    key_norm: Norm | None = None

    def linears(self) -> list[Linear]:
        parts = self.query, self.key, self.value, self.output, self.gate, self.up, self.down
        return [part for part in parts if part]


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: Matrix | None  # None only for a rank that is given its inputs by another.
    layers: Sequence[LayerWeights]
    final_norm: Norm | None
    head: Matrix | None = None  # None: the embedding is the head.
    positions: Matrix | None = None  # A row for each position, added to a token's embedding.

    def matrices(self) -> list[Matrix]:
        inner = (linear.weight for layer in self.layers for linear in layer.linears())
        return [each for each in (self.embedding, *inner, self.head, self.positions) if each]

    def num_bytes(self, quantization: Quantization | None) -> int:
        """What the native kernels hold, but for the few vectors."""
        return sum(matrix.num_bytes(quantization) for matrix in self.matrices())
