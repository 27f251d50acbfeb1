"""`Architecture`, which a family builds from a config, and the code that finds its weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from baton.engine.formats.checkpoint import Checkpoint, QuantMethod
from baton.kernels.spec import ModelSpec
from baton.kernels.weights import LayerWeights, Linear, Norm, Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorNames:
    """Tensor names without ".weight" or ".bias". A bias is used wherever the files have one."""

    base: str = ""  # The prefix of all but the head. Files that omit it are accepted too.
    embedding: str
    positions: str | None = None
    final_norm: str | None
    head: str = "lm_head"
    layer: str  # The prefix of the names below, with {} for the layer's number.
    attention_norm: str
    qkv: tuple[str, str, str] | str  # A single name is a fused matrix.
    head_norms: tuple[str, str] | None = None  # The query norm and the key norm.
    output: str
    mlp_norm: str
    gate: str | None = None
    up: str
    down: str
    are_transposed: bool = False  # Whether a layer's matrices are stored as [inputs, outputs].
    unused: tuple[str, ...] = ()  # Suffixes of tensors that may be present, and are ignored.


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    spec: ModelSpec
    max_positions: int
    names: TensorNames
    is_tied: bool
    first_position_row: int = 0
    embedding_size: int | None = None  # Set if it differs from the hidden size.
    adapt: Callable[[Weights, "WeightsReader"], Weights] = lambda weights, _: weights
    quant_method: QuantMethod | None = None

    @property
    def num_weights(self) -> int:
        """The number of parameters, ignoring biases and norms."""
        spec = self.spec
        heads = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
        layer = heads + spec.mlp_size * (3 if self.names.gate else 2)
        positions = self.max_positions if self.names.positions else 0
        tables = spec.vocab_size * (1 if self.is_tied else 2) + positions
        return (spec.num_layers * layer + tables) * spec.hidden_size

    def weights(self, checkpoint: Checkpoint) -> Weights:
        """Find the weights, and check each tensor's name, shape and dtype against the config."""
        reader = WeightsReader(self, checkpoint)
        weights = self.adapt(reader.weights(), reader)
        tied_head = (f"{self.names.head}.weight",) * self.is_tied
        checkpoint.tensors.require_all_found(self.names.unused + tied_head)
        return weights


class WeightsReader:
    def __init__(self, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = architecture, checkpoint
        self._spec, self._names = architecture.spec, architecture.names
        has_base = any(name.startswith(self._names.base) for name in checkpoint.tensors)
        self._base = self._names.base * has_base

    def weights(self) -> Weights:
        model, spec, names, matrix = self._model, self._spec, self._names, self._checkpoint.matrix
        table = spec.vocab_size, model.embedding_size or spec.hidden_size
        embedding, positions = self._base + names.embedding, None
        has_embedding = any(name.startswith(f"{embedding}.") for name in self._checkpoint.tensors)
        if model.is_tied and not has_embedding:
            embedding = names.head  # Tied weights are saved once, by some tools as the head.
        # Some fine-tunes untie the head, but leave `tie_word_embeddings` set.
        pair = f"{embedding}.weight", f"{names.head}.weight"
        is_tied = model.is_tied and not self._checkpoint.tensors.differ(*pair)
        if names.positions:
            first, end = model.first_position_row, model.first_position_row + model.max_positions
            positions = matrix(self._base + names.positions, end, spec.hidden_size)
            positions = positions.take(np.arange(first, end))
        return Weights(
            embedding=matrix(embedding, *table),
            layers=[self._layer(names.layer.format(n)) for n in range(spec.num_layers)],
            final_norm=self.norm(names.final_norm, spec.hidden_size) if names.final_norm else None,
            head=None if is_tied else matrix(names.head, *table),
            positions=positions,
        )

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        name = self._base + name
        weight = self._checkpoint.matrix(name, outputs, inputs, self._names.are_transposed)
        return Linear(weight, self._checkpoint.bias(name, outputs))

    def norm(self, name: str, size: int) -> Norm:
        name = self._base + name
        weight = self._checkpoint.vector(f"{name}.weight", size)
        return Norm(weight, self._checkpoint.bias(name, size))

    def _layer(self, at: str) -> LayerWeights:
        spec, names = self._spec, self._names
        hidden, mlp = spec.hidden_size, spec.mlp_size
        query, key, value = self._qkv(at)
        head_norms = [self.norm(at + name, spec.head_dim) for name in names.head_norms or ()]
        return LayerWeights(
            self.norm(at + names.attention_norm, hidden),
            query,
            key,
            value,
            self.linear(at + names.output, hidden, spec.num_heads * spec.head_dim),
            self.norm(at + names.mlp_norm, hidden),
            self.linear(at + names.gate, mlp, hidden) if names.gate else None,
            self.linear(at + names.up, mlp, hidden),
            self.linear(at + names.down, hidden, mlp),
            *head_norms,
        )

    def _qkv(self, at: str) -> list[Linear]:
        spec, names = self._spec, self._names.qkv
        sizes = [n * spec.head_dim for n in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        if isinstance(names, str):
            fused = self.linear(at + names, sum(sizes), spec.hidden_size)
            return [
                fused.take(rows) for rows in np.split(np.arange(sum(sizes)), np.cumsum(sizes[:2]))
            ]
        pairs = zip(names, sizes, strict=True)
        return [self.linear(at + name, size, spec.hidden_size) for name, size in pairs]
