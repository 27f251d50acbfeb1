"""The PyTorch reference: a slow, plain implementation that other kernels are tested against.

Like the native kernels, it sums in fp32 whatever the types of the weights and the KV cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from baton.kernels.cores import CoreShare
from baton.kernels.device_memory import pool_of, to_tensor
from baton.kernels.layout import KvMemory
from baton.kernels.matrices import Matrix, QuantizedRows
from baton.kernels.model import Batch
from baton.kernels.sampling import RowSampling, sample_row
from baton.kernels.spec import Activation, Floats, Indices, ModelSpec, Stage, Tensor
from baton.kernels.weights import LayerWeights, Linear, Norm, Weights

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _to_floats(tensor: Tensor) -> torch.Tensor:
    return to_tensor(tensor).float()


class _Table:
    """A matrix in memory. It keeps its stored type, and is converted to fp32 on each use."""

    def __init__(self, matrix: Matrix) -> None:
        rows = matrix.read(slice(0, matrix.shape[0]))
        self._rows = rows if isinstance(rows, QuantizedRows) else np.require(rows, None, ["C", "W"])

    def __getitem__(self, rows: slice | Indices) -> torch.Tensor:
        chosen = self._rows[rows]
        return _to_floats(chosen.floats() if isinstance(chosen, QuantizedRows) else chosen)


class _Projection:
    def __init__(self, linear: Linear) -> None:
        self.table, self._order = _Table(linear.weight), linear.weight.order
        self._bias = None if linear.bias is None else _to_floats(linear.bias)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = x if self._order is None else x[:, torch.from_numpy(self._order).long()]
        return functional.linear(x, self.table[:], self._bias)


def _normalizer(spec: ModelSpec, norm: Norm | None) -> Callable[[torch.Tensor], torch.Tensor]:
    if norm is None:
        return lambda x: x
    weight, bias = _to_floats(norm.weight), 0 if norm.bias is None else _to_floats(norm.bias)
    if spec.norm == "layer":
        return lambda x: functional.layer_norm(x, weight.shape, weight, eps=spec.norm_eps) + bias
    return lambda x: functional.rms_norm(x, weight.shape, weight, spec.norm_eps) + bias


class _Layer:
    def __init__(self, spec: ModelSpec, weights: LayerWeights) -> None:
        self.attention_norm = _normalizer(spec, weights.attention_norm)
        self.query_norm = _normalizer(spec, weights.query_norm)
        self.key_norm = _normalizer(spec, weights.key_norm)
        self.mlp_norm = _normalizer(spec, weights.mlp_norm)
        self.qkv = [_Projection(part) for part in (weights.query, weights.key, weights.value)]
        self.output = _Projection(weights.output)
        self._gate = weights.gate and _Projection(weights.gate)
        self._up, self._down = _Projection(weights.up), _Projection(weights.down)
        self._activate = ACTIVATIONS[spec.activation]

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        if self._gate:
            return self._down(self._activate(self._gate(x)) * self._up(x))
        return self._down(self._activate(self._up(x)))


@dataclass(slots=True)
class Activations:
    residual: torch.Tensor
    heads: torch.Tensor  # The queries after the QKV stage, and then attention's output.
    log_sums: torch.Tensor | None = None


class ReferenceModel:
    def __init__(
        self, spec: ModelSpec, weights: Weights, memory: KvMemory, threads: CoreShare | int
    ) -> None:
        self._cores = CoreShare.of(threads)
        torch.set_num_threads(self._cores.max_threads)
        self.spec = spec
        self.num_stages_run = 0
        self._embedding = weights.embedding and _Projection(Linear(weights.embedding))
        self._positions = weights.positions and _Table(weights.positions)
        self._layers = [_Layer(spec, layer) for layer in weights.layers]
        self._final_norm = _normalizer(spec, weights.final_norm)
        self._head = _Projection(Linear(weights.head)) if weights.head else self._embedding

        self._block_size = memory.layout.block_size
        pool, heads = pool_of(memory), (memory.num_blocks, spec.num_layers, spec.num_kv_heads)
        # Both as [block, layer, slot, kv head, head_dim].
        self._keys = pool[..., 0, :].view(*heads, spec.head_dim, -1).permute(0, 1, 4, 2, 3)
        self._values = pool[..., 1, :].view(*heads, -1, spec.head_dim).permute(0, 1, 3, 2, 4)

    def embed(self, batch: Batch) -> Activations:
        if not self._embedding:
            rows = torch.zeros(len(batch.tokens), self.spec.hidden_size)
            return Activations(rows, heads=torch.empty(0))
        rows = self._embedding.table[batch.tokens]
        if self._positions:
            rows += self._positions[batch.positions]
        return Activations(rows, heads=torch.empty(0))

    def residual(self, hidden: Activations) -> torch.Tensor:
        return hidden.residual

    def attended(self, hidden: Activations) -> tuple[torch.Tensor, torch.Tensor | None]:
        return hidden.heads, hidden.log_sums

    def run(self, batch: Batch, hidden: Activations, stages: range) -> None:
        for number in stages:
            torch.set_num_threads(self._cores.claim())
            index, stage = divmod(number, len(Stage))
            layer = self._layers[index]
            match stage:
                case Stage.QKV:
                    hidden.heads = self._project_qkv(batch, index, hidden.residual)
                case Stage.ATTENTION:
                    hidden.heads, hidden.log_sums = self._attend(batch, index, hidden.heads)
                case Stage.OUTPUT:
                    kept = self._skip_connection(hidden.residual, layer.attention_norm)
                    hidden.residual = kept + layer.output(hidden.heads.flatten(1))
                case Stage.MLP:
                    kept = self._skip_connection(hidden.residual, layer.mlp_norm)
                    hidden.residual = kept + layer.mlp(layer.mlp_norm(hidden.residual))
            self.num_stages_run += 1
        self._cores.release()

    def select(self, hidden: Activations, rows: Indices) -> Activations:
        return Activations(hidden.residual[torch.from_numpy(rows).long()], heads=torch.empty(0))

    def logits(self, hidden: Activations) -> Floats:
        assert self._head, "only rank 0 has the head"
        return self._head(self._final_norm(hidden.residual)).numpy()

    def sample(self, logits: Floats, params: Sequence[RowSampling]) -> list[int | None]:
        return [sample_row(*pair) for pair in zip(logits, params, strict=True)]

    def _skip_connection(
        self, residual: torch.Tensor, norm: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """The tensor that an attention or MLP block's output is added to."""
        if not self.spec.keeps_residual:
            return torch.zeros_like(residual)
        return norm(residual) if self.spec.is_post_norm else residual

    def _rotate(self, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if (rope := self.spec.rope) is None:
            return heads
        angles = positions[:, None, None] * torch.tensor(rope.frequencies, dtype=torch.float32)
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _project_qkv(self, batch: Batch, index: int, residual: torch.Tensor) -> torch.Tensor:
        layer, positions = self._layers[index], torch.from_numpy(batch.positions).long()
        x = layer.attention_norm(residual)
        queries, keys, values = (p(x).view(len(x), -1, self.spec.head_dim) for p in layer.qkv)
        queries, keys = layer.query_norm(queries), layer.key_norm(keys)
        _, ends, is_written = _attention_ranges(batch, window=0)
        largest = torch.finfo(self._keys.dtype).max
        for cache, new in (self._keys, self._rotate(keys, positions)), (self._values, values):
            stored = new.clamp(-largest, largest).to(cache.dtype)
            for rows, table in _sequences(batch):
                places = ends[rows][is_written[rows]] - 1
                blocks, slots = table[places // self._block_size], places % self._block_size
                cache[blocks, index, slots] = stored[rows][is_written[rows]]
        return self._rotate(queries, positions)

    def _attend(
        self, batch: Batch, index: int, queries: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        begins, ends, _ = _attention_ranges(batch, self.spec.window(index))
        num_kv_heads = self.spec.num_kv_heads
        grouped = torch.unflatten(queries * self.spec.head_dim**-0.5, 1, (num_kv_heads, -1))
        gathered, log_sums = [], []
        for rows, table in _sequences(batch):
            places = torch.arange(int(ends[rows][-1]))
            keys, values = (
                cache[table, index].flatten(0, 1)[: len(places)].float()
                for cache in (self._keys, self._values)
            )
            is_hidden = (places < begins[rows, None]) | (places >= ends[rows, None])
            scores = torch.einsum("rkgd,pkd->rkgp", grouped[rows], keys)
            scores = scores.masked_fill(is_hidden[:, None, None], -torch.inf)
            weights = scores.softmax(-1).masked_fill(is_hidden[:, None, None], 0)
            gathered.append(torch.einsum("rkgp,pkd->rkgd", weights, values).flatten(1, 2))
            log_sums.append(scores.logsumexp(-1).flatten(1))
        return torch.cat(gathered), torch.cat(log_sums)


def _attention_ranges(batch: Batch, window: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    begins, ends, writes = (torch.from_numpy(a).long() for a in batch.attention_ranges(window))
    return begins * bool(window), ends, writes.bool()


def _sequences(batch: Batch) -> Iterator[tuple[slice, torch.Tensor]]:
    """Each sequence's rows and block table."""
    for rows, table in zip(pairwise(batch.row_starts), pairwise(batch.block_starts), strict=True):
        yield slice(*rows), torch.from_numpy(batch.blocks[slice(*table)]).long()
