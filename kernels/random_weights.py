"""Seeded weights of any shape, for checking kernels without a download."""

from dataclasses import dataclass

import numpy as np

from baton.kernels.spec import DTYPES, LayerWeights, Linear, ModelSpec, Tensor


@dataclass(frozen=True, slots=True)
class RandomWeights:
    spec: ModelSpec
    dtype: str

    def embedding(self) -> Tensor:
        rng = np.random.default_rng(self.spec.num_layers)
        return self._linear(rng, self.spec.vocab_size, self.spec.hidden_size).weight

    def layer(self, index: int) -> LayerWeights:
        rng, spec = np.random.default_rng(index), self.spec
        hidden, heads = spec.hidden_size, spec.num_heads * spec.head_dim
        kv_heads = spec.num_kv_heads * spec.head_dim
        return LayerWeights(
            attention_norm=rng.uniform(0.5, 1.5, hidden).astype(np.float32),
            query=self._linear(rng, heads, hidden),
            key=self._linear(rng, kv_heads, hidden),
            value=self._linear(rng, kv_heads, hidden),
            output=self._linear(rng, hidden, heads),
            mlp_norm=rng.uniform(0.5, 1.5, hidden).astype(np.float32),
            gate=self._linear(rng, spec.mlp_size, hidden),
            up=self._linear(rng, spec.mlp_size, hidden),
            down=self._linear(rng, hidden, spec.mlp_size),
        )

    def final_norm(self) -> Tensor:
        return np.ones(self.spec.hidden_size, np.float32)

    def head(self) -> None:
        return None

    def _linear(self, rng: np.random.Generator, outputs: int, inputs: int) -> Linear:
        weight = rng.standard_normal((outputs, inputs), np.float32) * inputs**-0.5
        return Linear(weight.astype(DTYPES[self.dtype]))
