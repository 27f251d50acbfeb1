"""BERT and RoBERTa in PyTorch, on inputs laid end to end, so that no padding is computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.engine.encoders.recipe import Pooling, Recipe
from baton.engine.encoders.weights import Pair, Weights
from baton.runtime.encoding import Input, Vectors

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "Identity": lambda scores: scores,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Pair
    output: Pair
    attention_norm: Pair
    up: Pair
    down: Pair
    mlp_norm: Pair


class Bert:
    def __init__(self, recipe: Recipe, weights: Weights, num_threads: int) -> None:
        self.progress = 0  # Layers computed.
        self._recipe, self._shape, self._num_threads = recipe, recipe.shape, num_threads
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
        return _Layer(
            qkv=(torch.cat([each[0] for each in parts]), torch.cat([each[1] for each in parts])),
            output=pair("attention.output.dense", size, size),
            attention_norm=pair("attention.output.LayerNorm", size),
            up=pair("intermediate.dense", inner, size),
            down=pair("output.dense", size, inner),
            mlp_norm=pair("output.LayerNorm", size),
        )

    def run(self, step: Sequence[Input], /) -> Vectors:
        """A row for each input. Neighbours of equal length share their calls of attention."""
        if torch.get_num_threads() != self._num_threads:  # Each calling thread has its own count.
            torch.set_num_threads(self._num_threads)
        recipe, lengths = self._recipe, [len(each.tokens) for each in step]
        reads_first_only = recipe.pooling == ("cls",)
        with torch.inference_mode():
            states = self._embed(step)
            for layer in self._layers:
                is_last = layer is self._layers[-1]
                states = self._advance(layer, states, lengths, reads_first_only and is_last)
                self.progress += 1
            if not reads_first_only:
                texts = states.split(lengths)  # type: ignore[no-untyped-call]
                pooled = (torch.stack([_pool(t, mode) for t in texts]) for mode in recipe.pooling)
                states = torch.cat(list(pooled), dim=1)
            if self._head:
                states = torch.tanh(functional.linear(states, *self._head[0]))
                states = _ACTIVATIONS[recipe.activation](functional.linear(states, *self._head[1]))
            if recipe.card.is_normalized:
                states = functional.normalize(states, dim=1)
            return states[:, : recipe.card.dimensions].numpy()

    def _embed(self, step: Sequence[Input]) -> Tensor:
        shape, positions, types = self._shape, [], []
        for each in step:
            places = np.arange(len(each.tokens))
            types.append((places >= each.second_from) * min(1, shape.type_vocab_size - 1))
            if shape.first_position:  # RoBERTa does not count a padding token that a text spells.
                is_real = each.tokens != shape.pad_token_id
                places = np.cumsum(is_real) * is_real + shape.pad_token_id
            positions.append(places)
        words = self._words[_joined([each.tokens for each in step])]
        states = words + self._types[_joined(types)] + self._positions[_joined(positions)]
        return self._norm(states, self._input_norm)

    def _advance(
        self, layer: _Layer, states: Tensor, lengths: Sequence[int], first_only: bool
    ) -> Tensor:
        """With `first_only`, only each input's first row goes on past its keys and values."""
        size, heads = self._shape.hidden_size, self._shape.num_attention_heads
        qkv, mixed, kept, start = functional.linear(states, *layer.qkv), [], [], 0
        for length, run in groupby(lengths):
            end = start + length * len(list(run))
            group = qkv[start:end].view(-1, length, 3, heads, size // heads)
            queries, keys, values = group.permute(2, 0, 3, 1, 4)
            if first_only:
                queries = queries[:, :, :1]
                kept.append(states[start:end:length])
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            mixed.append(attended.transpose(1, 2).reshape(-1, size))
            start = end
        residual = torch.cat(kept) if first_only else states
        states = functional.linear(torch.cat(mixed), *layer.output).add_(residual)
        states = self._norm(states, layer.attention_norm)
        inner = _ACTIVATIONS[self._shape.hidden_act](functional.linear(states, *layer.up))
        return self._norm(functional.linear(inner, *layer.down).add_(states), layer.mlp_norm)

    def _norm(self, states: Tensor, norm: Pair) -> Tensor:
        return functional.layer_norm(states, states.shape[1:], *norm, self._shape.layer_norm_eps)


def _joined(parts: Sequence[np.typing.NDArray[np.integer]]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64))


def _pool(rows: Tensor, mode: Pooling) -> Tensor:
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return rows.mean(0)
        case "mean_sqrt_len_tokens":
            return rows.sum(0).div(len(rows) ** 0.5)
        case "weightedmean":
            weights = torch.arange(1.0, len(rows) + 1)
            return weights @ rows / weights.sum()
