"""Each Triton kernel on the reference's functions, to check it and to replace it if it fails."""

from itertools import pairwise

import torch
from torch.nn import functional

from baton.kernels import reference
from baton.kernels.kv_cache import LayerCache
from baton.kernels.ops import Activation
from baton.kernels.recurrence import StateCache
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.operands import (
    FP8_MAX,
    AttentionWork,
    ConvolveWork,
    DeltaRuleWork,
    DeviceExperts,
    DeviceMatrix,
    DeviceNorm,
    ExpertStack,
    KvWrite,
    RawHeads,
    Term,
)
from baton.kernels.triton.products.tiles import expert_tile_rows, rounds_inputs, tile_rows_for

# These bound a fallback's memory, whatever the size of the model or the context.
_SLAB_WEIGHTS = 1 << 24
_SLAB_SCORES = 1 << 24


def _normed(x: torch.Tensor, norm: DeviceNorm) -> torch.Tensor:
    return reference.normalize(x, norm.eps, norm.weight, norm.bias, bool(norm.is_centered))


def add_and_normalize(
    first: Term, second: Term | None, norm: DeviceNorm | None, size: int, dtype: torch.dtype
) -> list[torch.Tensor]:
    x, results = first.rows.float() * first.scale, []
    if second:
        results.append(x := x + second.rows.float() * second.scale)
    if norm:
        normed = _normed(torch.unflatten(x, 1, (-1, size)), norm)
        results.append(normed.flatten(1).to(dtype))
    return results


def activate(
    activation: Activation,
    x: torch.Tensor,
    other: torch.Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    other = None if other is None else other.float()
    return (reference.activate(activation, x.float(), other) * scale).to(dtype)


def prepare_heads(
    queries: RawHeads | None, kv: KvWrite | None, metadata: BatchMetadata, dtype: torch.dtype
) -> list[torch.Tensor]:
    def prepared(raw: RawHeads) -> torch.Tensor:
        x = _normed(raw.rows.float(), raw.norm) if raw.norm else raw.rows.float()
        if not raw.rope:
            return x
        angles = metadata.rotary_positions[:, None] * raw.rope.frequencies
        return reference.rotate(x, angles, raw.rope.scale)

    if kv:
        rows = metadata.writes.nonzero()[:, 0]
        cache = LayerCache(kv.pool, kv.keys.rows.shape[2], has_transposed_keys=False)
        places, size = metadata.ends[rows] - 1, cache.block_size
        at = metadata.blocks[metadata.tables[rows] + places // size], places % size
        cache.write(*at, prepared(kv.keys)[rows], prepared(kv.values)[rows])
    return [prepared(queries).flatten(1).to(dtype)] if queries else []


def attend(work: AttentionWork, metadata: BatchMetadata) -> None:
    _, num_heads, head_dim = work.queries.shape
    ends, tables = metadata.ends.tolist(), metadata.tables.tolist()
    begins = metadata.begins * bool(work.window)
    cache = LayerCache(work.pool, head_dim, has_transposed_keys=False)
    for first, stop in pairwise(metadata.batch.row_starts.tolist()):
        table, begin, end = tables[first], int(begins[first]), ends[stop - 1]
        # What precedes the window may hold NaN, which a weight of 0 would not cancel.
        skipped, slot = divmod(begin, cache.block_size)
        blocks = metadata.blocks[table + skipped : table - (-end // cache.block_size)]
        keys, values = (each[slot:] for each in cache.read(blocks, slot + end - begin))
        places = torch.arange(begin, end, device=keys.device)
        step = max(_SLAB_SCORES // (num_heads * max(end - begin, 1)), 1)
        for rows in (slice(row, min(row + step, stop)) for row in range(first, stop, step)):
            is_hidden = (places >= metadata.ends[rows, None]) | (places < begins[rows, None])
            queries = work.queries[rows].float() * work.scale
            found = reference.attend(queries, keys, values, is_hidden, work.sinks)
            work.gathered[rows], work.log_sums[rows] = found


def convolve(work: ConvolveWork, metadata: BatchMetadata, dtype: torch.dtype) -> torch.Tensor:
    sums = StateCache(work.pool.memory).convolve(work.op, work.x.float(), work.taps, metadata.batch)
    sums = sums if work.bias is None else sums + work.bias
    found = reference.activate(work.op.activation, sums)
    if work.norm_weight is not None:
        weight = work.norm_weight.view(-1, work.op.x.head_dim)
        heads = torch.unflatten(found[:, : weight.numel()], 1, weight.shape)
        heads.copy_(reference.normalize(heads, work.eps, weight, None, False))
    return found.to(dtype)


def apply_delta_rule(
    work: DeltaRuleWork, metadata: BatchMetadata, dtype: torch.dtype
) -> torch.Tensor:
    cache, inputs = StateCache(work.pool.memory), [rows.float() for rows in work.inputs]
    decays = work.decay_rates, work.decay_biases
    return cache.apply_delta_rule(work.op, inputs, *decays, metadata.batch).to(dtype)


def multiply(inputs: torch.Tensor, matrix: DeviceMatrix, bias: torch.Tensor | None) -> torch.Tensor:
    tile_rows = tile_rows_for(len(inputs), inputs)
    return _multiply_rows(inputs, matrix, bias, range(matrix.height), tile_rows)


def route(
    scores: torch.Tensor, count: int, renormalizes: bool, expert_scales: torch.Tensor | None
) -> list[torch.Tensor]:
    found = reference.route(scores, count, renormalizes, expert_scales)
    return [each.float().contiguous() for each in found]


def apply_experts(
    experts: DeviceExperts, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    size, count = experts.size, chosen.shape[1]
    tile_rows = expert_tile_rows(experts, x, count)

    def times(
        inputs: torch.Tensor, stacks: list[ExpertStack], expert: int, height: int
    ) -> torch.Tensor:
        stack = next(each for each in stacks if each.slots[expert] >= 0)
        slot = int(stack.slots[expert])
        inputs = inputs if stack.orders is None else inputs[:, stack.orders[slot]]
        own = range(slot * height, (slot + 1) * height)
        return _multiply_rows(inputs, stack.matrix, stack.bias, own, tile_rows)

    results = x.new_empty(chosen.numel(), experts.width)
    for expert in torch.unique(chosen.int()).tolist():
        pairs = (chosen.flatten() == expert).nonzero()[:, 0]
        rows = x[pairs // count]
        if experts.gates:
            gate, up = (times(rows, each, expert, size) for each in (experts.gates, experts.ups))
        else:
            gate, up = times(rows, experts.ups, expert, 2 * size).chunk(2, dim=1)
        inner = activate(experts.activation, gate, up, 1.0, x.dtype)
        results[pairs] = times(inner, experts.downs, expert, experts.width)
    return (results.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def _multiply_rows(
    inputs: torch.Tensor,
    matrix: DeviceMatrix,
    bias: torch.Tensor | None,
    rows: range,
    tile_rows: int,
) -> torch.Tensor:
    if rounds_inputs(matrix, inputs.dtype, tile_rows):
        factors = FP8_MAX / inputs.float().abs().amax(1, keepdim=True).clamp(min=1e-30)
        inputs = ((inputs * factors).to(torch.float8_e4m3fn).float() / factors).to(inputs.dtype)
    step = max(_SLAB_WEIGHTS // matrix.width, 1)
    slabs = (matrix.floats(slice(at, min(at + step, rows.stop))) for at in rows[::step])
    out = torch.cat([functional.linear(inputs, slab.to(inputs.dtype)) for slab in slabs], dim=1)
    return out if bias is None else out + bias[rows.start : rows.stop]
