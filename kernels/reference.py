"""The PyTorch reference: a slow, plain form of each op, which other kernels are tested against.

Like the native kernels, it sums in fp32 whatever the types of the weights and the KV cache.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from baton.kernels import ops
from baton.kernels.cores import CoreShare
from baton.kernels.device_memory import layers_of, to_tensor
from baton.kernels.dtypes import Floats, Indices, Tensor
from baton.kernels.executor import Executor
from baton.kernels.kv_cache import LayerCache
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.matrices import Linear, Matrix, QuantizedRows
from baton.kernels.model import Batch
from baton.kernels.program import Program, live_values
from baton.kernels.recurrence import StateCache
from baton.kernels.sampling import RowSampling, sample_row


def activate(
    activation: ops.Activation, x: torch.Tensor, other: torch.Tensor | None = None
) -> torch.Tensor:
    """If `other` is given, `x` is its gate."""
    limit = activation.limit
    match activation.kind:
        case "silu":
            x = functional.silu(x)
        case "relu":
            x = functional.relu(x)
        case "sigmoid":
            x = x.sigmoid()
        case "gelu_tanh":
            x = functional.gelu(x, approximate="tanh")
        case "softcap":
            x = limit * (x / limit).tanh()
        case "clamped_swiglu":
            assert other is not None
            x, other = x.clamp(max=limit), other.clamp(-limit, limit) + 1
            x = x * (activation.slope * x).sigmoid()
    return x if other is None else x * other


def normalize(
    x: torch.Tensor,
    eps: float,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    is_centered: bool,
) -> torch.Tensor:
    """Normalizes along the last dimension."""
    x = x - x.mean(-1, keepdim=True) if is_centered else x
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def scale_by_position(
    op: ops.ScaleByPosition, x: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """`positions` is a column."""
    return x * (1 + op.growth * (positions // op.period).log1p())


def rotate(heads: torch.Tensor, angles: torch.Tensor, scale: float) -> torch.Tensor:
    """`heads` is [row, head, head_dim], and `angles` is [row, pair]."""
    cos, sin, half = angles[:, None].cos() * scale, angles[:, None].sin() * scale, angles.shape[1]
    first, second, rest = heads.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def route(
    scores: torch.Tensor, count: int, renormalizes: bool, expert_scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    chosen = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
    weights = scores.softmax(-1, dtype=torch.float32).gather(1, chosen)
    weights = weights / weights.sum(-1, keepdim=True) if renormalizes else weights
    return chosen, weights if expert_scales is None else weights * expert_scales[chosen]


def attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    is_hidden: torch.Tensor,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence's heads and log-sums, from scaled queries. `is_hidden` is [row, position]."""
    grouped, is_hidden = torch.unflatten(queries, 1, (keys.shape[1], -1)), is_hidden[:, None, None]
    scores = torch.einsum("rkgd,pkd->rkgp", grouped, keys).masked_fill(is_hidden, -torch.inf)
    log_sums = scores.logsumexp(-1)
    if sinks is not None:
        log_sums = log_sums.logaddexp(sinks.view(log_sums.shape[1:]))
    weights = (scores - log_sums[..., None]).exp().masked_fill(is_hidden, 0)
    return torch.einsum("rkgp,pkd->rkgd", weights, values).flatten(1, 2), log_sums.flatten(1)


class ReferenceModel(Executor):
    def __init__(
        self,
        program: Program,
        memory: KvMemory,
        threads: CoreShare | int,
        tables: Mapping[Matrix, "_Table"] | None = None,
    ) -> None:
        self.program, self._cores = program, CoreShare.of(threads)
        torch.set_num_threads(self._cores.max_threads)
        self._tables = {m: (tables or {}).get(m) or _Table(m) for m in program.matrices()}
        self._live = live_values(program.ops, program.output, program.hidden)
        self._values: dict[ops.Value, torch.Tensor] = {}
        self._num_ops_run = 0
        layers = zip(layers_of(memory), memory.layout.layers, strict=True)
        is_transposed = memory.layout.has_transposed_keys
        self._caches = [LayerCache(layer, shape.head_dim, is_transposed) for layer, shape in layers]
        self._states, self._places = StateCache(memory), memory.layout.places

    def sibling(
        self, program: Program, layout: KvLayout, num_blocks: int
    ) -> tuple[Executor, KvMemory]:
        memory = KvMemory(layout, num_blocks)
        return ReferenceModel(program, memory, self._cores, self._tables), memory

    @property
    def progress(self) -> int:
        return self._num_ops_run

    def begin(self, batch: Batch) -> None:
        self._batch, self._values = batch, {}

    def run(self, indices: range) -> None:
        for index in indices:
            if isinstance(op := self.program.ops[index], ops.Exchange):
                continue
            torch.set_num_threads(self._cores.claim())
            self._values.update(zip(op.outputs, self._compute(op), strict=True))
            self._values = {value: self._values[value] for value in self._live[index + 1]}
            self._num_ops_run += 1
        self._cores.release()

    @contextmanager
    def editing(self, value: ops.Value) -> Iterator[torch.Tensor]:
        rows = self._values.get(value, torch.empty(len(self._batch.tokens), value.width))
        self._values[value] = rows.contiguous()
        yield self._values[value]

    def output(self) -> Floats:
        assert self.program.output, "only rank 0 has an output"
        return self._values[self.program.output].numpy()

    def sample(self, logits: Floats, params: Sequence[RowSampling]) -> list[int | None]:
        return [sample_row(*pair) for pair in zip(logits, params, strict=True)]

    def _compute(self, op: ops.Op) -> list[torch.Tensor]:
        batch, values = self._batch, self._values
        positions = torch.from_numpy(batch.positions).long()[:, None]
        match op:
            case ops.Lookup():
                return [self._look_up(op)]
            case ops.Norm():
                return [_normalize(op, values[op.x])]
            case ops.Product():
                y = self._project(values[op.x], op.linear, op.gate, op.activation) * op.scale
                return [values[op.residual] + y if op.residual else y]
            case ops.Elementwise(y=None):
                return [values[op.x] * op.scale]
            case ops.Elementwise(y=ops.Value() as other):
                combine = torch.add if op.kind == "add" else torch.mul
                return [combine(values[op.x], values[other]) * op.scale]
            case ops.Columns():
                return [values[op.x][:, op.start : op.start + op.out.width]]
            case ops.Rope():
                turns = torch.from_numpy(batch.rotary_positions)[:, None]
                angles = turns * torch.tensor(op.table.frequencies, dtype=torch.float32)
                return [rotate(self._heads(op.x), angles, op.table.scale).flatten(1)]
            case ops.ScaleByPosition():
                return [scale_by_position(op, values[op.x], positions)]
            case ops.StoreKv():
                self._store(op)
                return []
            case ops.Attention():
                return self._attend(op)[: len(op.outputs)]
            case ops.Convolve():
                bias = 0 if op.bias is None else _to_floats(op.bias)
                y = self._states.convolve(op, values[op.x], _to_floats(op.taps), batch)
                return [activate(op.activation, y + bias)]
            case ops.DeltaRule():
                rates, biases = _to_floats(op.decay_rates), _to_floats(op.decay_biases)
                inputs = [values[each] for each in op.inputs]
                return [self._states.apply_delta_rule(op, inputs, rates, biases, batch)]
            case ops.Route():
                scales = None if op.expert_scales is None else _to_floats(op.expert_scales)
                found = route(values[op.scores], op.out_experts.width, op.renormalizes, scales)
                return [each.float() for each in found]
            case ops.Experts():
                y = self._mix(op) * op.scale
                return [values[op.residual] + y if op.residual else y]
            case ops.KeepLogitRows():
                self._batch, rows = batch.for_logits(), torch.from_numpy(batch.logit_rows).long()
                return [values[value][rows] for value in op.values]
        raise NotImplementedError(op)

    def _look_up(self, op: ops.Lookup) -> torch.Tensor:
        batch = self._batch
        indices = {"token": batch.tokens, "position": batch.positions, "adapter": batch.adapters}
        found = self._tables[op.table][indices[op.by]] * op.scale
        if op.takes_embeddings:
            rows, given = map(torch.from_numpy, batch.embedded(op.out.width))
            found[rows] = given
        return found

    def _heads(self, value: ops.Value) -> torch.Tensor:
        return torch.unflatten(self._values[value], 1, (value.num_heads, value.head_dim))

    def _project(
        self,
        x: torch.Tensor,
        linear: Linear,
        gate: Linear | None = None,
        activation: ops.Activation = ops.IDENTITY,
    ) -> torch.Tensor:
        if not len(x):  # Converting the weights is the costly part.
            return torch.empty(0, linear.weight.shape[0])
        order, bias = linear.weight.order, None if linear.bias is None else _to_floats(linear.bias)
        ordered = x if order is None else x[:, torch.from_numpy(order).long()]
        y = functional.linear(ordered, self._tables[linear.weight][:], bias)
        return activate(activation, self._project(x, gate), y) if gate else activate(activation, y)

    def _mix(self, op: ops.Experts) -> torch.Tensor:
        x, chosen, weights = (self._values[value] for value in (op.x, op.chosen, op.weights))
        total = torch.zeros(len(x), op.out.width)
        for number, expert in enumerate(op.experts):
            rows, choices = (chosen == number).nonzero(as_tuple=True)
            inner = self._project(x[rows], expert.up, expert.gate, op.activation)
            total[rows] += weights[rows, choices, None] * self._project(inner, expert.down)
        return total

    def _store(self, op: ops.StoreKv) -> None:
        batch = self._batch.for_table(self._places[op.layer].table)
        _, ends, is_written = _attention_ranges(batch, window=0)
        cache, keys, values = self._caches[op.layer], self._heads(op.keys), self._heads(op.values)
        for rows, table in _sequences(batch):
            own = torch.arange(rows.start, rows.stop)[is_written[rows]]
            places, size = ends[own] - 1, cache.block_size
            cache.write(table[places // size], places % size, keys[own], values[own])

    def _attend(self, op: ops.Attention) -> list[torch.Tensor]:
        batch = self._batch.for_table(self._places[op.layer].table)
        begins, ends, _ = _attention_ranges(batch, op.window)
        cache, queries = self._caches[op.layer], self._heads(op.queries) * op.scale
        found, log_sums = torch.empty_like(queries), queries.new_empty(queries.shape[:2])
        sinks = None if op.sinks is None else _to_floats(op.sinks)
        for rows, table in _sequences(batch):
            skipped = int(begins[rows][0]) // cache.block_size  # These may have been dropped.
            places = torch.arange(skipped * cache.block_size, int(ends[rows][-1]))
            keys, values = cache.read(table[skipped:], len(places))
            is_hidden = (places < begins[rows, None]) | (places >= ends[rows, None])
            found[rows], log_sums[rows] = attend(queries[rows], keys, values, is_hidden, sinks)
        return [found.flatten(1), log_sums]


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


def _normalize(op: ops.Norm, rows: torch.Tensor) -> torch.Tensor:
    x = torch.unflatten(rows, 1, (op.x.width // op.size, op.size))
    weight, bias = (None if each is None else _to_floats(each) for each in (op.weight, op.bias))
    return normalize(x, op.eps, weight, bias, op.is_centered).flatten(1)


def _attention_ranges(batch: Batch, window: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    begins, ends, writes = (torch.from_numpy(a).long() for a in batch.attention_ranges(window))
    return begins * bool(window), ends, writes.bool()


def _sequences(batch: Batch) -> Iterator[tuple[slice, torch.Tensor]]:
    """Each sequence's rows and block table."""
    for rows, table in zip(pairwise(batch.row_starts), pairwise(batch.block_starts), strict=True):
        yield slice(*rows), torch.from_numpy(batch.blocks[slice(*table)]).long()
