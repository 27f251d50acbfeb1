"""The PyTorch reference: slow, plain, and the standard that other kernels are held to.

Like the native kernels it sums in fp32, whatever type the weights and the cache are stored in.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from baton.kernels.layout import KvMemory
from baton.kernels.model import Batch, Indices
from baton.kernels.sampling import Choice, choose
from baton.kernels.spec import Floats, LayerWeights, Linear, ModelSpec, Stage, Tensor, Weights


def _to_torch(tensor: Tensor) -> torch.Tensor:
    # torch cannot read NumPy's bfloat16, so every type crosses as bytes.
    as_bytes = torch.from_numpy(np.ascontiguousarray(tensor).view(np.uint8))
    return as_bytes.view(getattr(torch, tensor.dtype.name))


class _Projection:
    def __init__(self, linear: Linear) -> None:
        self.weight = _to_torch(linear.weight)
        self._bias = None if linear.bias is None else _to_torch(linear.bias).float()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weight.float(), self._bias)


class _Layer:
    def __init__(self, weights: LayerWeights) -> None:
        self.attention_norm = _to_torch(weights.attention_norm).float()
        self.mlp_norm = _to_torch(weights.mlp_norm).float()
        self.qkv = [_Projection(part) for part in (weights.query, weights.key, weights.value)]
        self.output = _Projection(weights.output)
        self.gate, self.up = _Projection(weights.gate), _Projection(weights.up)
        self.down = _Projection(weights.down)


@dataclass(slots=True)
class Activations:
    residual: torch.Tensor
    heads: torch.Tensor  # Queries after the QKV stage, and what they gathered after attention.


class ReferenceModel:
    def __init__(
        self, spec: ModelSpec, weights: Weights, memory: KvMemory, num_threads: int
    ) -> None:
        torch.set_num_threads(num_threads)
        self.spec = spec
        self.num_stages_run = 0
        self._embedding = _Projection(Linear(weights.embedding()))
        self._layers = [_Layer(weights.layer(index)) for index in range(spec.num_layers)]
        self._final_norm = _to_torch(weights.final_norm()).float()
        head = weights.head()
        self._head = self._embedding if head is None else _Projection(Linear(head))
        self._frequencies = torch.tensor(spec.rope.frequencies, dtype=torch.float32)

        self._block_size = memory.layout.block_size
        pool = torch.from_numpy(memory.bytes).view(getattr(torch, memory.layout.dtype))
        heads = memory.num_blocks, spec.num_layers, spec.num_kv_heads
        pool = pool.view(*heads, 2, -1)
        # Both as [block, layer, slot, kv head, head_dim].
        self._keys = pool[..., 0, :].view(*heads, spec.head_dim, -1).permute(0, 1, 4, 2, 3)
        self._values = pool[..., 1, :].view(*heads, -1, spec.head_dim).permute(0, 1, 3, 2, 4)

    def embed(self, batch: Batch) -> Activations:
        rows = self._embedding.weight[torch.from_numpy(batch.tokens).long()]
        return Activations(rows.float(), heads=torch.empty(0))

    def run(self, batch: Batch, hidden: Activations, stages: range) -> None:
        for number in stages:
            index, stage = divmod(number, len(Stage))
            layer = self._layers[index]
            match stage:
                case Stage.QKV:
                    hidden.heads = self._project_qkv(batch, index, hidden.residual)
                case Stage.ATTENTION:
                    hidden.heads = self._attend(batch, index, hidden.heads)
                case Stage.OUTPUT:
                    hidden.residual += layer.output(hidden.heads.flatten(1))
                case Stage.MLP:
                    x = self._norm(hidden.residual, layer.mlp_norm)
                    hidden.residual += layer.down(functional.silu(layer.gate(x)) * layer.up(x))
            self.num_stages_run += 1

    def select(self, hidden: Activations, rows: Indices) -> Activations:
        return Activations(hidden.residual[torch.from_numpy(rows).long()], heads=torch.empty(0))

    def logits(self, hidden: Activations) -> Floats:
        return self._head(self._norm(hidden.residual, self._final_norm)).numpy()

    def choose(self, logits: Floats, choices: Sequence[Choice]) -> list[int | None]:
        return [choose(*pair) for pair in zip(logits, choices, strict=True)]

    def _norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, weight.shape, weight, self.spec.norm_eps)

    def _rotate(self, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos() * self.spec.rope.scale, angles.sin() * self.spec.rope.scale
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _project_qkv(self, batch: Batch, index: int, residual: torch.Tensor) -> torch.Tensor:
        layer, positions = self._layers[index], torch.from_numpy(batch.positions).long()
        x = self._norm(residual, layer.attention_norm)
        queries, keys, values = (p(x).view(len(x), -1, self.spec.head_dim) for p in layer.qkv)
        blocks = torch.cat(
            [table[positions[rows] // self._block_size] for rows, table in _spans(batch)]
        )
        largest = torch.finfo(self._keys.dtype).max
        for cache, new in (self._keys, self._rotate(keys, positions)), (self._values, values):
            stored = new.clamp(-largest, largest).to(cache.dtype)
            cache[blocks, index, positions % self._block_size] = stored
        return self._rotate(queries, positions)

    def _attend(self, batch: Batch, index: int, queries: torch.Tensor) -> torch.Tensor:
        gathered = []
        for rows, table in _spans(batch):
            positions = torch.from_numpy(batch.positions[rows])
            length = int(positions[-1]) + 1
            keys, values = (
                cache[table, index].flatten(0, 1)[:length].transpose(0, 1).float()
                for cache in (self._keys, self._values)
            )
            visible = torch.arange(length) <= positions[:, None]
            heads = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1), keys, values, visible, enable_gqa=True
            )
            gathered.append(heads.transpose(0, 1))
        return torch.cat(gathered)


def _spans(batch: Batch) -> Iterator[tuple[slice, torch.Tensor]]:
    """Each sequence's rows and block table."""
    for rows, table in zip(pairwise(batch.row_starts), pairwise(batch.block_starts), strict=True):
        yield slice(*rows), torch.from_numpy(batch.blocks[slice(*table)]).long()
