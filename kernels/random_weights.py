"""Seeded weights of any shape, for checking kernels without a download."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from baton.kernels.matrices import Matrix, QuantizedRows, QuantLayout
from baton.kernels.spec import DTYPES, ModelSpec
from baton.kernels.weights import LayerWeights, Linear, Norm, Weights


def random_weights(spec: ModelSpec, *forms: str | QuantLayout) -> Weights:
    """Weights for a Llama with a tied head. Its matrices cycle through `forms`."""
    rng, turns, hidden = np.random.default_rng(0), cycle(forms), spec.hidden_size
    heads, kv_heads = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

    def linear(*shape: int) -> Linear:
        return Linear(random_matrix(rng, shape, next(turns)))

    def norm() -> Norm:
        return Norm(rng.uniform(0.5, 1.5, hidden).astype(np.float32))

    def layer() -> LayerWeights:
        return LayerWeights(
            attention_norm=norm(),
            query=linear(heads, hidden),
            key=linear(kv_heads, hidden),
            value=linear(kv_heads, hidden),
            output=linear(hidden, heads),
            mlp_norm=norm(),
            gate=linear(spec.mlp_size, hidden),
            up=linear(spec.mlp_size, hidden),
            down=linear(hidden, spec.mlp_size),
        )

    embedding, layers = linear(spec.vocab_size, hidden), [layer() for _ in range(spec.num_layers)]
    return Weights(embedding.weight, layers, Norm(np.ones(hidden, np.float32)))


def random_matrix(
    rng: np.random.Generator, shape: Sequence[int], form: str | QuantLayout
) -> Matrix:
    """A matrix whose outputs have about the same magnitude as its inputs."""
    height, width = shape
    if isinstance(form, str):
        weights = rng.standard_normal((height, width), np.float32) * width**-0.5
        return Matrix.of(weights.astype(DTYPES[form]))
    least, end = (-128, 128) if form.bits == 8 else (0, 16)
    step = 3.5 * width**-0.5 / (2 if form.levels else end - least)
    groups = height, -(-width // form.group_size)
    scales = rng.uniform(0.5 * step, 1.5 * step, groups).astype(np.float16).astype(np.float32)
    offsets = (-rng.uniform(0.9, 1.1, groups) * (least + end - 1) / 2 * scales).astype(np.float16)
    codes = rng.integers(least, end, (height, width), np.int8)
    return Matrix.of(
        QuantizedRows(form, codes, scales, offsets.astype(np.float32) if form.has_offsets else None)
    )
