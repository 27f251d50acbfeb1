"""BERT and RoBERTa. Inputs are packed end to end, so that no padding is computed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import xxhash

from baton.engine.formats.tensor_index import TensorIndex
from baton.engine.models.encoder import EncoderSpec
from baton.kernels.cores import CoreShare
from baton.kernels.dtypes import DTYPES
from baton.runtime.embeddings import EncoderInput, Vectors
from baton.runtime.errors import ModelError
from baton.runtime.model_files.locate import ModelFiles
from baton.task_worker.encoders.numpy_ops import Array, NumpyOps, Pair
from baton.task_worker.encoders.pooling import normalize_and_cut, pool


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Pair
    output: Pair
    attention_norm: Pair
    up: Pair
    down: Pair
    mlp_norm: Pair


class Bert:
    step_tokens = 1024  # Large enough for efficient matmuls, and small enough for the CPU cache.

    def __init__(
        self, spec: EncoderSpec, files: ModelFiles, ops: NumpyOps, cores: CoreShare
    ) -> None:
        self.progress = 0  # Layers computed.
        self._spec, self._config, self._ops, self._cores = spec, spec.config, ops, cores
        self._tensors, self._hash = TensorIndex(files, _canonical_name), xxhash.xxh3_128()
        heads = [name for name in self._tensors if name.startswith(("classifier.", "qa_outputs."))]
        if heads and spec.has_default_pooling:
            raise ModelError(
                f"the weights in {files.path} have the head {heads[0]:.80}, so this is not an "
                "embedding model; for a reranker, name its `architectures` in config.json"
            )
        config, size = spec.config, spec.config.hidden_size
        table = "embeddings.{}_embeddings.weight".format
        self._words = self._read(table("word"), config.vocab_size, size)
        self._positions = self._read(table("position"), config.max_position_embeddings, size)
        self._types = self._read(table("token_type"), config.type_vocab_size, size)
        self._input_norm = self._read_pair("embeddings.LayerNorm", size)
        self._layers = [self._read_layer(index) for index in range(config.num_hidden_layers)]
        self._head: tuple[Pair, Pair] | None = None
        if spec.card.task == "rerank":
            dense, score = "classifier.dense", "classifier.out_proj"
            if config.model_type == "bert":
                dense, score = "pooler.dense", "classifier"
            self._head = self._read_pair(dense, size, size), self._read_pair(score, 1, size)
        self.weights_digest = self._hash.hexdigest()
        del self._tensors  # It may keep the checkpoint mapped.

    def _read(self, name: str, *shape: int) -> Array:
        tensor = self._tensors.find(name, shape, [*DTYPES, "float64"])
        # Always a copy, since the file may be mapped, and may be replaced while it is served.
        array = np.array(tensor.whole(), np.float32, order="C")
        self._hash.update(array.data)
        return array

    def _read_pair(self, name: str, *shape: int) -> Pair:
        return self._read(f"{name}.weight", *shape), self._read(f"{name}.bias", shape[0])

    def _read_layer(self, index: int) -> _Layer:
        size, inner = self._config.hidden_size, self._config.intermediate_size

        def pair(name: str, *shape: int) -> Pair:
            return self._read_pair(f"encoder.layer.{index}.{name}", *shape)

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
        """Return a row for each input. Adjacent inputs of equal length share one attention call."""
        spec, lengths = self._spec, [len(each.tokens) for each in step]
        reads_first_only = spec.pooling == ("cls",)
        states = self._embed(step)
        for layer in self._layers:
            self._ops.num_threads = self._cores.claim()
            is_last = layer is self._layers[-1]
            states = self._run_layer(layer, states, lengths, reads_first_only and is_last)
            self.progress += 1
        self._cores.release()
        if not reads_first_only:
            texts = np.split(states, np.cumsum(lengths[:-1], dtype=np.int64))
            states = pool(texts, spec.pooling)
        if self._head:
            states = self._ops.linear(states, self._head[0], "Tanh")
            states = self._ops.linear(states, self._head[1], spec.activation)
        return normalize_and_cut(states, spec.card)

    def layer_multiplies(self, lengths: Sequence[int]) -> int:
        config = self._config
        return sum(n * (config.layer_weights + 2 * n * config.hidden_size) for n in lengths)

    def _embed(self, step: Sequence[EncoderInput]) -> Array:
        config, positions, types = self._config, [], []
        for each in step:
            indices = np.arange(len(each.tokens))
            types.append((indices >= each.second_from) * min(1, config.type_vocab_size - 1))
            if config.first_position:  # RoBERTa gives no position to a padding token in the text.
                is_real = each.tokens != config.pad_token_id
                indices = np.cumsum(is_real) * is_real + config.pad_token_id
            positions.append(indices)
        states = self._words[np.concatenate([each.tokens for each in step])]
        states += self._types[np.concatenate(types)]
        return self._add_norm(states, self._positions[np.concatenate(positions)], self._input_norm)

    def _run_layer(
        self, layer: _Layer, states: Array, lengths: Sequence[int], first_only: bool
    ) -> Array:
        """With `first_only`, only the first token of each input is computed, for CLS pooling."""
        ops, size, heads = self._ops, self._config.hidden_size, self._config.num_attention_heads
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
        inner = ops.linear(states, layer.up, self._config.hidden_act)
        return self._add_norm(ops.linear(inner, layer.down), states, layer.mlp_norm)

    def _add_norm(self, states: Array, residual: Array, norm: Pair) -> Array:
        return self._ops.add_norm(states, residual, norm, self._config.layer_norm_eps)


def _canonical_name(name: str) -> str:
    """Drop the family's prefix. Early BERT files call a norm's weight and bias gamma and beta."""
    name = re.sub(r"^(bert|roberta)\.", "", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
