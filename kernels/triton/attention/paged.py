"""Paged attention. One kernel serves prompts and replies, with tiles from `plan.py`."""

import math
from functools import cache

import torch
import triton
import triton.language as tl

from baton.kernels.kv_cache import block_size_of
from baton.kernels.triton.attention.plan import MAX_SPLITS, Split, Tiling
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.dots import IS_INTERPRETED, count_processors, dot, is_hopper, tile_size
from baton.kernels.triton.int8_kv import count_hadamard_steps, hadamard, half_size, scales_of
from baton.kernels.triton.operands import AttentionWork

_NUM_FIELDS = tl.constexpr(len(Split._fields))
_MERGED_ROWS = 4  # The programs that share the rows of a tile's merge, for each head.


@triton.jit
def _entry(entries, index):
    """The fields of a `Split`."""
    at = entries + index * _NUM_FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def _sweep(
    best, total, sums, query, scale, head_pool, block_stride, table, step, last_step,
    begin, end, own_begin, own_end,
    HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, PLACES: tl.constexpr, IS_MASKED: tl.constexpr,
):  # fmt: skip
    """Add steps of `PLACES` positions to a softmax. Unless `IS_MASKED`, each lane sees them all."""
    is_scaled: tl.constexpr = head_pool.dtype.element_ty == tl.int8
    half, dims = half_size(head_pool, HEAD_DIM, BLOCK_SIZE), tl.arange(0, query.shape[1])[None, :]
    for index in range(step, last_step):
        places = index * PLACES + tl.arange(0, PLACES)
        # What no row sees may hold NaN, which a weight of 0 would not cancel.
        is_used = (places >= begin) & (places < end) if IS_MASKED else tl.full([PLACES], 1, tl.int1)
        is_real, slots = is_used[:, None] & (dims < HEAD_DIM), places % BLOCK_SIZE
        starts = tl.load(table + places // BLOCK_SIZE, is_used, 0).to(tl.int64) * block_stride
        at = head_pool + (starts + slots * HEAD_DIM)[:, None] + dims
        keys = tl.load(at, is_real, 0.0).to(query.dtype)
        scores = dot(query, tl.trans(keys), tl.zeros([query.shape[0], PLACES], tl.float32))
        if is_scaled:
            key_scales = scales_of(head_pool + starts, slots, HEAD_DIM, BLOCK_SIZE)
            scores *= tl.load(key_scales, is_used, 0.0)[None, :]
        if IS_MASKED:
            is_seen = places[None, :] < own_end[:, None]
            if own_begin is not None:
                is_seen &= places[None, :] >= own_begin[:, None]
            scores = tl.where(is_seen, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1) * scale)
        shift = tl.where(new_best == float("-inf"), 0.0, new_best)
        weights, fade = tl.exp2(scores * scale[:, None] - shift[:, None]), tl.exp2(best - shift)
        best, total = new_best, total * fade + tl.sum(weights, 1)
        values = tl.load(at + half, is_real, 0.0).to(query.dtype)
        if is_scaled:
            # The values' scales move into the weights, which are then scaled to fit float16.
            value_scales = scales_of(head_pool + starts + half, slots, HEAD_DIM, BLOCK_SIZE)
            scaled = weights * tl.load(value_scales, is_used, 0.0)[None, :]
            top = tl.maximum(tl.max(scaled, 1), 1e-30)[:, None]
            found = dot((scaled / top).to(query.dtype), values, tl.zeros_like(sums))
            sums = sums * fade[:, None] + found * top
        else:
            sums = dot(weights.to(query.dtype), values, sums * fade[:, None])
    return best, total, sums


@triton.jit
def _attend(
    queries, query_stride, pool, block_stride, sinks, out, log_sums, parts, part_log_sums,
    splits, begins, ends, tables, blocks, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HAS_WINDOW: tl.constexpr, SKIPS_MASKS: tl.constexpr, HADAMARD_STEPS: tl.constexpr,
    LANES: tl.constexpr, PLACES: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    # A lane is one query head of one row. Heads that share a KV head read it together.
    kv_head = tl.program_id(0) % (HEADS // GROUP)
    first, count, split, num_splits, slot = _entry(splits, tl.program_id(0) // (HEADS // GROUP))
    if count == 0:
        return
    lanes, dims = tl.arange(0, LANES), tl.arange(0, DIMS)[None, :]
    rows, heads = first + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    is_lane = lanes < count * GROUP
    is_real = is_lane[:, None] & (dims < HEAD_DIM)
    query_at = rows.to(tl.int64) * query_stride + heads * HEAD_DIM
    query = tl.load(queries + query_at[:, None] + dims, is_real, 0.0)
    is_scaled: tl.constexpr = pool.dtype.element_ty == tl.int8
    dtype: tl.constexpr = tl.float16 if is_scaled else pool.dtype.element_ty  # That of the dots.
    scales = tl.zeros([LANES], tl.float32) + scale
    if is_scaled:
        query = hadamard(query.to(tl.float32), HADAMARD_STEPS)
    if dtype == tl.float16 and query.dtype != tl.float16:
        # The cache's type must not limit the queries, so a large one is scaled to fit.
        excess = tl.maximum(tl.max(tl.abs(query.to(tl.float32)), 1) / 32768, 1.0)
        query, scales = query.to(tl.float32) / excess[:, None], scales * excess
    query = query.to(tl.float32).to(dtype)

    own_end, end = tl.load(ends + rows, is_lane, 0), tl.load(ends + first + count - 1)
    own_begin = tl.load(begins + rows, is_lane, 0) if HAS_WINDOW else None
    begin = tl.load(begins + first) if HAS_WINDOW else 0
    share = tl.cdiv(tl.cdiv(end, PLACES) - begin // PLACES, num_splits)
    step = begin // PLACES + split * share
    last_step = tl.minimum(tl.cdiv(end, PLACES), step + share)

    table = blocks + tl.load(tables + first)
    head_pool = pool + kv_head * (2 * half_size(pool, HEAD_DIM, BLOCK_SIZE))
    best = tl.full([LANES], float("-inf"), tl.float32)
    total, sums = tl.zeros([LANES], tl.float32), tl.zeros([LANES, DIMS], tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, is_lane, 0.0) * 1.4426950408889634
        best, total = tl.where(split == 0, sink, best), tl.where(split == 0, 1.0, total)
    if SKIPS_MASKS:
        stop = tl.maximum(tl.minimum(tl.load(ends + first) // PLACES, last_step), step)
        best, total, sums = _sweep(
            best, total, sums, query, scales, head_pool, block_stride, table, step, stop,
            begin, end, own_begin, own_end, HEAD_DIM, BLOCK_SIZE, PLACES, False,
        )  # fmt: skip
        step = stop
    best, total, sums = _sweep(
        best, total, sums, query, scales, head_pool, block_stride, table, step, last_step,
        begin, end, own_begin, own_end, HEAD_DIM, BLOCK_SIZE, PLACES, True,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)  # If no position was visible, `best` is -inf.
    sums, log_sum = sums * (1 / total)[:, None], (best + tl.log2(total)) * 0.6931471805599453
    if num_splits == 1:
        at = rows.to(tl.int64) * HEADS + heads
        tl.store(out + at[:, None] * HEAD_DIM + dims, sums, is_real)
        tl.store(log_sums + at, log_sum, is_lane)
    else:
        part = (slot * (LANES // GROUP) + lanes // GROUP) * HEADS + heads
        tl.store(parts + part[:, None] * HEAD_DIM + dims, sums, is_real)
        tl.store(part_log_sums + part, log_sum, is_lane)


@triton.jit
def _merge(
    parts, part_log_sums, out, log_sums, merges,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
):  # fmt: skip
    first, count, _, num_splits, slot = _entry(merges, tl.program_id(0))
    head, splits, dims = tl.program_id(1), tl.arange(0, SPLITS), tl.arange(0, DIMS)
    is_split, is_dim = splits < num_splits, dims < HEAD_DIM
    for row in range(tl.program_id(2), count, tl.num_programs(2)):
        part = ((slot + splits) * ROWS + row) * HEADS + head
        logs = tl.load(part_log_sums + part, is_split, float("-inf"))
        is_real = is_split[:, None] & is_dim[None, :]
        values = tl.load(parts + part[:, None] * HEAD_DIM + dims[None, :], is_real, 0.0)
        best = tl.max(logs, 0)
        weights = tl.exp(logs - tl.where(best == float("-inf"), 0.0, best))
        total = tl.sum(weights, 0)
        total = tl.where(total == 0, 1.0, total)
        at = (first + row).to(tl.int64) * HEADS + head
        tl.store(out + at * HEAD_DIM + dims, tl.sum(values * weights[:, None], 0) / total, is_dim)
        tl.store(log_sums + at, best + tl.log(total))


@cache
def tilings_of(
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    window: int,
    pool: torch.dtype,
    device: torch.device,
) -> tuple[Tiling, Tiling]:
    """For short chunks, which are bound by memory, and for long ones, bound by arithmetic."""
    group, per_head = num_heads // num_kv_heads, count_processors(device) / num_kv_heads
    lanes = max(_fitting(128, head_dim, pool), tile_size(group))
    return (
        Tiling(False, tile_size(group) // group, window, math.ceil(4 * per_head), 64),
        Tiling(True, lanes // group, window, math.ceil(per_head), 512),
    )


def attend(work: AttentionWork, metadata: BatchMetadata, skips_long: bool = False) -> None:
    pool, (_, num_heads, head_dim) = work.pool, work.queries.shape
    num_kv_heads, dims = pool.shape[1], tile_size(head_dim)
    kind = pool.dtype, pool.device
    for tiling in tilings_of(num_heads, num_kv_heads, head_dim, work.window, *kind):
        splits, merges = metadata.attention[tiling]
        if not len(splits) or (skips_long and tiling.is_long):
            continue
        group = num_heads // num_kv_heads
        lanes = tile_size(tiling.tile_rows * group)
        # A tile of several splits has at least 1.5 times their planned size.
        num_parts = 2 * tiling.num_wanted * (lanes // group) * num_heads
        parts, part_log_sums = (work.log_sums.new_empty(num_parts * n) for n in (head_dim, 1))
        _attend[(len(splits) * num_kv_heads,)](
            work.queries, work.queries.stride(0), pool, pool.stride(0), work.sinks,
            work.gathered, work.log_sums, parts, part_log_sums,
            splits, metadata.begins, metadata.ends, metadata.tables, metadata.blocks,
            work.scale * math.log2(math.e),
            num_heads, group, head_dim, block_size_of(pool, head_dim),
            work.window > 0, tiling.is_long and not work.window, count_hadamard_steps(head_dim),
            LANES=lanes, DIMS=dims, **_options(tiling.is_long, lanes, head_dim, *kind),
        )  # fmt: skip
        if len(merges):
            _merge[len(merges), num_heads, _MERGED_ROWS if tiling.is_long else 1](
                parts, part_log_sums, work.gathered, work.log_sums, merges,
                num_heads, head_dim, lanes // group, MAX_SPLITS, dims,
            )  # fmt: skip


@cache
def _options(
    is_long: bool, lanes: int, head_dim: int, pool: torch.dtype, device: torch.device
) -> dict[str, int]:
    # Prefetching the widest heads would overflow shared memory.
    stages = (2 if torch.version.hip else 3) - (_head_bytes(head_dim, pool) > 512)
    places = _fitting(
        128 if is_long and is_hopper(device) and pool.itemsize == 2 else 64, head_dim, pool
    )
    return {"PLACES": places, "num_warps": 8 if lanes >= 128 else 4, "num_stages": stages}


def _head_bytes(head_dim: int, dtype: torch.dtype) -> int:
    """The size of a head in a tile, where int8 codes become float16."""
    return tile_size(head_dim) * max(dtype.itemsize, 2)


def _fitting(most: int, head_dim: int, dtype: torch.dtype) -> int:
    """Reduce a tile's size for wide heads, so that it fits in shared memory."""
    if dtype == torch.float32 and not IS_INTERPRETED:  # These dots are unrolled into registers.
        most //= 2
    return max(min(most, most * 256 // _head_bytes(head_dim, dtype)), 16)
