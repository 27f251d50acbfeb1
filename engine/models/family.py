"""What a model family has to say: how its config and tensor names map onto the kernels' terms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from baton.engine.formats.checkpoint import Checkpoint, QuantMethod
from baton.kernels.spec import ModelSpec
from baton.kernels.weights import LayerWeights, Linear, Norm, Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorNames:
    """Of tensors, without ".weight" or ".bias". A bias is used wherever there is one."""

    base: str = ""  # Comes before all but the head, unless the model was saved without one.
    embedding: str
    positions: str | None = None
    final_norm: str | None
    head: str = "lm_head"
    layer: str  # Comes before those below, with the layer's number for {}.
    attention_norm: str
    qkv: tuple[str, str, str] | str  # Or one matrix of all three.
    head_norms: tuple[str, str] | None = None  # Of queries and keys.
    output: str
    mlp_norm: str
    gate: str | None = None
    up: str
    down: str
    are_transposed: bool = False  # A layer's matrices have a row for each input.
    unused: tuple[str, ...] = ()  # How the names end of tensors that some files hold to no purpose.


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """A family's reading of one model's config."""

    spec: ModelSpec
    max_positions: int
    names: TensorNames
    is_tied: bool
    first_position_row: int = 0
    embedding_size: int | None = None  # Where it is not the hidden size.
    adapt: Callable[[Weights, "WeightsReader"], Weights] = lambda weights, _: weights
    scheme: QuantMethod | None = None

    @property
    def num_weights(self) -> int:
        """In its matrices."""
        spec = self.spec
        heads = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
        layer = heads + spec.mlp_size * (3 if self.names.gate else 2)
        tables = spec.vocab_size * (2 - self.is_tied) + self.max_positions * bool(
            self.names.positions
        )
        return (spec.num_layers * layer + tables) * spec.hidden_size

    def weights(self, checkpoint: Checkpoint) -> Weights:
        """Holds each tensor's name, shape and type against the config."""
        parts = WeightsReader(self, checkpoint)
        weights = self.adapt(parts.weights(), parts)
        tied_head = (f"{self.names.head}.weight",) * self.is_tied
        checkpoint.tensors.require_all_found(self.names.unused + tied_head)
        return weights


class WeightsReader:
    """One checkpoint's tensors, under one family's names."""

    def __init__(self, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = architecture, checkpoint
        self._spec, self._names = architecture.spec, architecture.names
        has_base = any(name.startswith(self._names.base) for name in checkpoint.tensors)
        self._base = self._names.base * has_base

    def weights(self) -> Weights:
        model, spec, names, matrix = self._model, self._spec, self._names, self._checkpoint.matrix
        table = spec.vocab_size, model.embedding_size or spec.hidden_size
        embedding, positions = self._base + names.embedding, None
        if model.is_tied and not any(
            n.startswith(f"{embedding}.") for n in self._checkpoint.tensors
        ):
            embedding = names.head  # A tied pair is saved once, and some tools keep the head.
        # Some fine-tunes train the head apart, and leave the config as it was.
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
