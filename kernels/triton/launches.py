"""Binds each fused op to its weights on the device, and to the kernels that compute it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch.nn import functional

from baton.kernels import ops, reference
from baton.kernels.device_memory import DeviceMemory, layers_of, upload
from baton.kernels.layout import KvMemory
from baton.kernels.ops import Op, Value
from baton.kernels.triton import fusion
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.device_kernels import DeviceKernels
from baton.kernels.triton.loading import Loader
from baton.kernels.triton.operands import (
    AttentionWork,
    ConvolveWork,
    DeltaRuleWork,
    KvWrite,
    RawHeads,
    StatePool,
    Term,
)


class Caches:
    """The views of a pool that the kernels take."""

    def __init__(self, memory: DeviceMemory | KvMemory) -> None:
        self.layers, self.states = layers_of(memory), StatePool(memory)
        self.tables = [place.table for place in memory.layout.places]


@dataclass(slots=True)
class Frame:
    """What the ops of a step work on. A value's rows are fp32, or of the products' type."""

    kernels: DeviceKernels
    caches: Caches
    metadata: BatchMetadata
    values: dict[Value, torch.Tensor]

    def kv_layer(self, layer: int) -> tuple[torch.Tensor, BatchMetadata]:
        """A layer's view of the pool, and the metadata that has its block table."""
        return self.caches.layers[layer], self.metadata.for_table(self.caches.tables[layer])

    def heads(self, value: Value) -> torch.Tensor:
        return torch.unflatten(self.values[value], 1, (value.num_heads, value.head_dim))


# Queues an op's work, and returns its outputs. It never changes its inputs.
Launch = Callable[[Frame], Sequence[torch.Tensor]]


def needing_fp32(fused: Sequence[Op], output: Value | None) -> set[Value | None]:
    """The other values go only to matrix products, which would round them anyway."""
    needed = {output}
    for op in reversed(fused):
        match op:
            case fusion.Matmul() if not any(each.weight.is_sensitive for each in op.linears):
                pass
            case ops.Experts():
                needed |= {op.chosen, op.weights}
            case ops.Attention():
                pass
            case ops.Columns() if op.out not in needed:
                pass
            case ops.DeltaRule():
                needed |= {op.decays, op.strengths}
            case _:
                needed.update(op.inputs)
    return needed


def bind(op: Op, loader: Loader, dtype: torch.dtype) -> Launch:
    """`dtype` is for the op's main output, where a kernel has the choice."""
    match op:
        case ops.Lookup():
            return _lookup(op, loader)
        case fusion.Matmul():
            return _matmul(op, loader)
        case fusion.Activate():
            return partial(_activate, op, dtype)
        case fusion.AddNorm():
            return _add_norm(op, loader, dtype)
        case fusion.PrepareHeads():
            return _prepare_heads(op, loader, dtype)
        case ops.Attention():
            return partial(_attend, op, loader.vector(op.sinks), dtype)
        case ops.Convolve():
            return _convolve(op, loader, dtype)
        case ops.DeltaRule():
            return _delta_rule(op, loader, dtype)
        case ops.Route():
            return partial(_route, op, loader.vector(op.expert_scales))
        case ops.Experts():
            return _experts(op, loader)
        case fusion.Concatenate():
            return lambda frame: [_side_by_side([frame.values[x] for x in op.parts])]
        case ops.Columns():
            return lambda frame: [frame.values[op.x].narrow(1, op.start, op.out.width)]
        case ops.ScaleByPosition():
            return lambda frame: [
                reference.scale_by_position(
                    op, frame.values[op.x], frame.metadata.positions[:, None]
                )
            ]
    raise NotImplementedError(op)


def _lookup(op: ops.Lookup, loader: Loader) -> Launch:
    table = loader.matrix(op.table)

    def launch(frame: Frame) -> list[torch.Tensor]:
        own = frame.metadata
        indices = {"token": own.tokens, "position": own.positions, "adapter": own.adapters}
        found = table.floats(indices[op.by])
        found = found if op.scale == 1 else found * op.scale
        if op.takes_embeddings and own.batch.embeddings:
            rows, given = (upload(a, found.device) for a in own.batch.embedded(op.out.width))
            found = found.float().index_copy(0, rows.long(), given)
        return [found]

    return launch


def _matmul(op: fusion.Matmul, loader: Loader) -> Launch:
    linears = loader.linears(op.linears)

    def launch(frame: Frame) -> list[torch.Tensor]:
        outs: list[torch.Tensor] = []
        for linear in linears:
            x = frame.values[op.x].to(linear.dtype)
            x = x if linear.order is None else x.index_select(1, linear.order)
            if linear.matrix.layout:
                y = frame.kernels.multiply(x, linear.matrix, linear.bias)
            else:
                y = functional.linear(x, linear.matrix.planes.codes, linear.bias)
            outs += y.split_with_sizes(linear.heights, dim=1)
        return outs

    return launch


def _activate(op: fusion.Activate, dtype: torch.dtype, frame: Frame) -> list[torch.Tensor]:
    other = frame.values[op.other] if op.other else None
    return [frame.kernels.activate(op.activation, frame.values[op.x], other, op.scale, dtype)]


def _add_norm(op: fusion.AddNorm, loader: Loader, dtype: torch.dtype) -> Launch:
    norm, size = (loader.norm(op.norm), op.norm.size) if op.norm else (None, op.outs[0].width)

    def launch(frame: Frame) -> list[torch.Tensor]:
        terms = zip(op.terms, op.scales, strict=True)
        first, *rest = (Term(frame.values[value], float(scale)) for value, scale in terms)
        return frame.kernels.add_and_normalize(first, rest[0] if rest else None, norm, size, dtype)

    return launch


def _prepare_heads(op: fusion.PrepareHeads, loader: Loader, dtype: torch.dtype) -> Launch:
    def bound(chain: fusion.HeadChain) -> Callable[[Frame], RawHeads]:
        norm = loader.norm(chain.norm) if chain.norm else None
        rope = loader.rope(chain.rope.table) if chain.rope else None
        return lambda frame: RawHeads(frame.heads(chain.x), norm, rope)

    queries, kv = op.queries and bound(op.queries), [bound(chain) for chain in op.kv]

    def launch(frame: Frame) -> list[torch.Tensor]:
        write, metadata = None, frame.metadata
        if kv:
            pool, metadata = frame.kv_layer(op.layer)
            write = KvWrite(kv[0](frame), kv[1](frame), pool)
        return frame.kernels.prepare_heads(queries and queries(frame), write, metadata, dtype)

    return launch


def _attend(
    op: ops.Attention, sinks: torch.Tensor | None, dtype: torch.dtype, frame: Frame
) -> list[torch.Tensor]:
    queries, (pool, metadata) = frame.heads(op.queries), frame.kv_layer(op.layer)
    gathered = queries.new_empty(queries.shape, dtype=dtype)
    log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    work = AttentionWork(queries, pool, op.scale, op.window, sinks, gathered, log_sums)
    frame.kernels.attend(work, metadata)
    return [gathered.flatten(1), log_sums][: len(op.outputs)]


def _side_by_side(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Neighbouring columns of one tensor, such as a fused product's, need no copy."""
    *starts, width = accumulate((each.shape[1] for each in parts), initial=0)
    origins = {
        (each.untyped_storage().data_ptr(), each.storage_offset() - start, each.stride())
        for each, start in zip(parts, starts, strict=True)
    }
    if len(origins) > 1:
        return torch.cat(list(parts), dim=1)
    return parts[0].as_strided((len(parts[0]), width), parts[0].stride())


def _convolve(op: ops.Convolve, loader: Loader, dtype: torch.dtype) -> Launch:
    weights = loader.floats(op.taps), loader.vector(op.bias)
    norm: tuple[float, torch.Tensor | None] = 0.0, None
    if isinstance(op, fusion.ConvolveAndNorm):
        norm = float(op.eps), loader.vector(op.norm_weight)

    def launch(frame: Frame) -> list[torch.Tensor]:
        work = ConvolveWork(op, frame.values[op.x], *weights, frame.caches.states, *norm)
        return [frame.kernels.convolve(work, frame.metadata, dtype)]

    return launch


def _delta_rule(op: ops.DeltaRule, loader: Loader, dtype: torch.dtype) -> Launch:
    inputs, weights = op.inputs, (loader.floats(op.decay_rates), loader.floats(op.decay_biases))

    def launch(frame: Frame) -> list[torch.Tensor]:
        rows = [frame.values[x] for x in inputs]
        rows[:2] = (each.to(loader.dtype) for each in rows[:2])
        work = DeltaRuleWork(op, rows, *weights, frame.caches.states)
        return [frame.kernels.apply_delta_rule(work, frame.metadata, dtype)]

    return launch


def _route(op: ops.Route, scales: torch.Tensor | None, frame: Frame) -> list[torch.Tensor]:
    scores = frame.values[op.scores]
    return frame.kernels.route(scores, op.out_experts.width, op.renormalizes, scales)


def _experts(op: ops.Experts, loader: Loader) -> Launch:
    """`fusion` has already taken the op's scale and residual."""
    experts = loader.experts(op)

    def launch(frame: Frame) -> list[torch.Tensor]:
        routing = (frame.values[each].float().contiguous() for each in (op.chosen, op.weights))
        return [frame.kernels.apply_experts(experts, frame.values[op.x].to(loader.dtype), *routing)]

    return launch
