"""BERT and RoBERTa, on inputs laid end to end, so that no padding is computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from baton.engine.models.encoder import EncoderSpec, Pooling
from baton.kernels.cores import CoreShare
from baton.runtime.embeddings import EncoderInput, Vectors
from baton.task_worker.encoders.ops import Array, Ops, Pair
from baton.task_worker.encoders.weights import Weights

_SMALLEST_NORM = 1e-12  # As in sentence-transformers.


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Pair
    output: Pair
    attention_norm: Pair
    up: Pair
    down: Pair
    mlp_norm: Pair


class Bert:
    def __init__(self, recipe: EncoderSpec, weights: Weights, ops: Ops, cores: CoreShare) -> None:
        self.progress = 0  # Layers computed.
        self._recipe, self._shape, self._ops, self._cores = recipe, recipe.shape, ops, cores
        if recipe.has_default_pooling:
            weights.refuse_head()
        shape, size = recipe.shape, recipe.shape.hidden_size
        self._words, self._positions, self._types = (
            weights.take(f"embeddings.{kind}_embeddings.weight", count, size)
            for kind, count in (
                ("word", shape.vocab_size),
                ("position", shape.max_position_embeddings),
                ("token_type", shape.type_vocab_size),
            )
        )
        self._input_norm = weights.pair("embeddings.LayerNorm", size)
        self._layers = [self._layer(weights, index) for index in range(shape.num_hidden_layers)]
        self._head: tuple[Pair, Pair] | None = None
        if recipe.card.task == "rerank":
            dense, score = ("classifier.dense", "classifier.out_proj")
            if shape.model_type == "bert":
                dense, score = "pooler.dense", "classifier"
            self._head = weights.pair(dense, size, size), weights.pair(score, 1, size)

    def _layer(self, weights: Weights, index: int) -> _Layer:
        size, inner = self._shape.hidden_size, self._shape.intermediate_size

        def pair(name: str, *shape: int) -> Pair:
            return weights.pair(f"encoder.layer.{index}.{name}", *shape)

        parts = [pair(f"attention.self.{name}", size, size) for name in ("query", "key", "value")]
        matrices, biases = zip(*parts, strict=True)
        return _Layer(
            qkv=(np.concatenate(matrices), np.concatenate(biases)),
            output=pair("attention.output.dense", size, size),
            attention_norm=pair("attention.output.LayerNorm", size),
            up=pair("intermediate.dense", inner, size),
            down=pair("output.dense", size, inner),
            mlp_norm=pair("output.LayerNorm", size),
        )

    def run(self, step: Sequence[EncoderInput], /) -> Vectors:
        """A row for each input. Neighbours of equal length share their calls of attention."""
        recipe, lengths = self._recipe, [len(each.tokens) for each in step]
        reads_first_only = recipe.pooling == ("cls",)
        states = self._embed(step)
        for layer in self._layers:
            self._ops.num_threads = self._cores.claim()
            is_last = layer is self._layers[-1]
            states = self._advance(layer, states, lengths, reads_first_only and is_last)
            self.progress += 1
        self._cores.release()
        if not reads_first_only:
            texts = np.split(states, np.cumsum(lengths[:-1], dtype=np.int64))
            states = np.hstack([[_pool(text, mode) for text in texts] for mode in recipe.pooling])
        if self._head:
            states = self._ops.linear(states, self._head[0], "Tanh")
            states = self._ops.linear(states, self._head[1], recipe.activation)
        if recipe.card.is_normalized:
            states /= np.maximum(np.linalg.norm(states, axis=1, keepdims=True), _SMALLEST_NORM)
        return states[:, : recipe.card.dimensions]

    def _embed(self, step: Sequence[EncoderInput]) -> Array:
        shape, positions, types = self._shape, [], []
        for each in step:
            places = np.arange(len(each.tokens))
            types.append((places >= each.second_from) * min(1, shape.type_vocab_size - 1))
            if shape.first_position:  # RoBERTa does not count a padding token that a text spells.
                is_real = each.tokens != shape.pad_token_id
                places = np.cumsum(is_real) * is_real + shape.pad_token_id
            positions.append(places)
        states = self._words[np.concatenate([each.tokens for each in step])]
        states += self._types[np.concatenate(types)]
        return self._add_norm(states, self._positions[np.concatenate(positions)], self._input_norm)

    def _advance(
        self, layer: _Layer, states: Array, lengths: Sequence[int], first_only: bool
    ) -> Array:
        """With `first_only`, only each input's first row goes on past its keys and values."""
        ops, size, heads = self._ops, self._shape.hidden_size, self._shape.num_attention_heads
        qkv, mixed, kept, start = ops.linear(states, layer.qkv), [], [], 0
        for length, run in groupby(lengths):
            end = start + length * len(list(run))
            group = qkv[start:end].reshape(-1, length, 3, heads, size // heads)
            queries, keys, values = group.transpose(2, 0, 3, 1, 4)
            if first_only:
                queries = queries[:, :, :1]
                kept.append(states[start:end:length])
            mixed.append(ops.attend(queries, keys, values))
            start = end
        residual = np.concatenate(kept) if first_only else states
        attended = ops.linear(np.concatenate(mixed) if mixed[1:] else mixed[0], layer.output)
        states = self._add_norm(attended, residual, layer.attention_norm)
        inner = ops.linear(states, layer.up, self._shape.hidden_act)
        return self._add_norm(ops.linear(inner, layer.down), states, layer.mlp_norm)

    def _add_norm(self, states: Array, residual: Array, norm: Pair) -> Array:
        return self._ops.add_norm(states, residual, norm, self._shape.layer_norm_eps)


def _pool(rows: Array, mode: Pooling) -> Array:
    match mode:
        case "cls":
            pooled = rows[0]
        case "lasttoken":
            pooled = rows[-1]
        case "max":
            pooled = rows.max(0)
        case "mean":
            pooled = rows.mean(0)
        case "mean_sqrt_len_tokens":
            pooled = rows.sum(0) / len(rows) ** 0.5
        case "weightedmean":
            weights = np.arange(1, len(rows) + 1, dtype=np.float32)
            pooled = weights @ rows / weights.sum()
    return np.asarray(pooled, np.float32)
