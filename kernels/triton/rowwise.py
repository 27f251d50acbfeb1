"""Kernels that work on each row separately: norms, activations, and RoPE with the KV write."""

import torch
import triton
import triton.language as tl

from baton.kernels.kv_cache import block_size_of
from baton.kernels.ops import Activation
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.dots import tile_size
from baton.kernels.triton.int8_kv import (
    count_hadamard_steps,
    hadamard,
    half_size,
    quantize,
    scales_of,
)
from baton.kernels.triton.operands import DeviceNorm, KvWrite, RawHeads, Term

_TILE_ELEMENTS = 1024


@triton.jit
def _moments(x, is_real, norm, SIZE: tl.constexpr):
    """Return each row's mean, and the factor that normalizes it."""
    mean = tl.zeros([x.shape[0], 1], tl.float32)
    if norm.is_centered != 0:
        mean = tl.sum(x, 1)[:, None] / SIZE
        x = tl.where(is_real, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + norm.eps)


@triton.jit
def _weigh(x, norm, columns, is_column):
    weight = tl.load(norm.weight + columns, is_column, 0.0)
    return x * weight + tl.load(norm.bias + columns, is_column, 0.0)


@triton.jit(do_not_specialize=["num_lanes"])
def _add_and_normalize(
    first, first_stride, second, second_stride, norm, total, normed, num_lanes,
    SIZE: tl.constexpr, PARTS: tl.constexpr, SECOND_STEP: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A lane is one of the parts of a row that are normalized separately.
    lanes = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    rows, inside = lanes // PARTS, lanes % PARTS * SIZE + columns
    at, is_real = lanes * SIZE + columns, (lanes < num_lanes) & (columns < SIZE)
    x = tl.load(first.rows + rows * first_stride + inside, is_real, 0.0).to(tl.float32)
    x *= first.scale
    if second is not None:
        y = tl.load(second.rows + rows * second_stride + inside * SECOND_STEP, is_real, 0.0)
        x += y.to(tl.float32) * second.scale
        tl.store(total + at, x, is_real)
    if norm is not None:
        mean, factor = _moments(x, is_real, norm, SIZE)
        tl.store(normed + at, _weigh((x - mean) * factor, norm, columns, columns < SIZE), is_real)


def add_and_normalize(
    first: Term, second: Term | None, norm: DeviceNorm | None, size: int, dtype: torch.dtype
) -> list[torch.Tensor]:
    """The sum in fp32 if there are two terms, and then its norm in `dtype` if there is one."""
    x, columns = first.rows, tile_size(size)
    total = x.new_empty(x.shape, dtype=torch.float32) if second else None
    normed = x.new_empty(x.shape, dtype=dtype) if norm else None
    num_lanes, lanes = x.numel() // size, max(_TILE_ELEMENTS // columns, 1)
    _add_and_normalize[(triton.cdiv(num_lanes, lanes),)](
        first, x.stride(0), second, second and second.rows.stride(0), norm, total, normed,
        num_lanes, size, x.shape[1] // size, second and _column_step(second.rows),
        lanes, columns, num_warps=8 if columns > 2048 else 4,
    )  # fmt: skip
    return [each for each in (total, normed) if each is not None]


def _column_step(rows: torch.Tensor) -> int:
    """0 for a single column, which then stands for every column."""
    return int(rows.shape[1] > 1)


@triton.jit
def sigmoid(x):
    # Here and below, clamps are comparisons, because `tl.minimum` would drop a NaN.
    return 1 / (1 + tl.exp(tl.where(x < -80.0, 80.0, -x)))


@triton.jit
def activated(x, limit, slope, KIND: tl.constexpr):
    if KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "sigmoid":
        x = sigmoid(x)
    elif KIND == "silu":
        x *= sigmoid(x)
    elif KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "softcap":
        x = limit * (2 * sigmoid(2 * x / limit) - 1)
    elif KIND == "clamped_swiglu":
        x = tl.where(x > limit, limit, x)
        x *= sigmoid(slope * x)
    else:
        tl.static_assert(KIND == "none")
    return x


@triton.jit
def gated(gate, other, limit, KIND: tl.constexpr):
    """`gate` has been through `activated`."""
    if KIND == "clamped_swiglu":
        other = tl.where(other > limit, limit, tl.where(other < -limit, -limit, other)) + 1
    return gate * other


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    inputs, stride, others, other_stride, out, num_rows, limit, slope, scale,
    WIDTH: tl.constexpr, KIND: tl.constexpr, STEP: tl.constexpr, OTHER_STEP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_real = (rows < num_rows) & (columns < WIDTH)
    x = tl.load(inputs + rows * stride + columns * STEP, is_real, 0.0).to(tl.float32)
    x = activated(x, limit, slope, KIND)
    if others is not None:
        other = tl.load(others + rows * other_stride + columns * OTHER_STEP, is_real, 0.0)
        x = gated(x, other.to(tl.float32), limit, KIND)
    tl.store(out + rows * WIDTH + columns, x * scale, is_real)


def activate(
    activation: Activation,
    x: torch.Tensor,
    other: torch.Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """If `other` is given, `x` is its gate. Either may be a single column."""
    num_rows, width = len(x), max(x.shape[1], 0 if other is None else other.shape[1])
    out = x.new_empty(num_rows, width, dtype=dtype)
    columns = min(tile_size(width), _TILE_ELEMENTS)
    rows = _TILE_ELEMENTS // columns
    _activate[triton.cdiv(num_rows, rows), triton.cdiv(width, columns)](
        x, x.stride(0), other, None if other is None else other.stride(0), out, num_rows,
        float(activation.limit), float(activation.slope), float(scale),
        width, activation.kind, _column_step(x), None if other is None else _column_step(other),
        rows, columns,
    )  # fmt: skip
    return out


@triton.jit
def _prepared(
    raw, stride, norm, rope, positions, rows, heads, is_row, dims, HEAD_DIM: tl.constexpr
):
    """A tile of heads, after their norm and their rotation."""
    is_dim = dims < HEAD_DIM
    is_real, source = is_row & is_dim, raw + rows * stride + heads * HEAD_DIM
    x = tl.load(source + dims, is_real, 0.0).to(tl.float32)
    if norm is not None:
        mean, factor = _moments(x, is_real, norm, HEAD_DIM)
        x = _weigh((x - mean) * factor, norm, dims, is_dim)
    if rope is not None:
        half = rope.num_pairs
        is_low, does_turn = dims < half, dims < 2 * half
        partners = tl.where(is_low, dims + half, dims - half)
        partner = tl.load(source + partners, is_row & does_turn, 0.0).to(tl.float32)
        if norm is not None:
            partner = _weigh((partner - mean) * factor, norm, partners, does_turn)
        turns = tl.load(rope.frequencies + tl.minimum(dims, partners), does_turn, 0.0)
        angles = tl.load(positions + rows, is_row, 0).to(tl.float32) * turns
        turned = x * tl.cos(angles) + tl.where(is_low, -partner, partner) * tl.sin(angles)
        x = tl.where(does_turn, turned * rope.scale, x)
    return x


@triton.jit
def _overflows(x, dtype: tl.constexpr):
    """1 where `x` is not finite in a type. Each limit is the least number that rounds to inf."""
    if dtype == tl.float16:
        fits = tl.abs(x) < 65520.0
    elif dtype == tl.bfloat16:
        fits = tl.abs(x) < 3.39617752923046e38
    else:
        fits = tl.abs(x) < float("inf")
    return tl.where(fits, 0, 1)


@triton.jit(do_not_specialize=["num_rows"])
def _prepare_heads(
    queries, query_stride, query_norm, query_rope, keys, key_stride, key_norm, key_rope,
    values, value_stride, value_norm, value_rope, out, pool, block_stride,
    positions, ends, writes, tables, blocks, num_rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HADAMARD_STEPS: tl.constexpr, LANES: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    # A lane is one head of one row. There are fewer KV heads, so only the first programs have any.
    first = tl.program_id(0).to(tl.int64) * LANES
    lanes, dims = first + tl.arange(0, LANES)[:, None], tl.arange(0, DIMS)[None, :]
    if queries is not None:
        is_query = lanes // HEADS < num_rows
        x = _prepared(
            queries, query_stride, query_norm, query_rope,
            positions, lanes // HEADS, lanes % HEADS, is_query, dims, HEAD_DIM,
        )  # fmt: skip
        tl.store(out + lanes * HEAD_DIM + dims, x, is_query & (dims < HEAD_DIM))
    if pool is not None:  # noqa: SIM102 (The first test is made when compiling.)
        if first < num_rows * KV_HEADS:
            rows, heads = lanes // KV_HEADS, lanes % KV_HEADS
            is_kept = tl.load(writes + rows, rows < num_rows, 0) != 0
            place, table = tl.load(ends + rows, is_kept, 1) - 1, tl.load(tables + rows, is_kept, 0)
            block = tl.load(blocks + table + place // BLOCK_SIZE, is_kept, 0).to(tl.int64)
            half = half_size(pool, HEAD_DIM, BLOCK_SIZE)
            start = pool + block * block_stride + heads * (2 * half)
            slot, is_real = place % BLOCK_SIZE, is_kept & (dims < HEAD_DIM)
            k = _prepared(
                keys, key_stride, key_norm, key_rope,
                positions, rows, heads, is_kept, dims, HEAD_DIM,
            )  # fmt: skip
            v = _prepared(
                values, value_stride, value_norm, value_rope,
                positions, rows, heads, is_kept, dims, HEAD_DIM,
            )  # fmt: skip
            dtype: tl.constexpr = pool.dtype.element_ty
            faults = tl.where(is_real, _overflows(k, dtype) + _overflows(v, dtype), 0)
            is_lost = tl.sum(faults, 1)[:, None] > 0
            if dtype == tl.int8:
                is_held = is_real & ~is_lost
                k = tl.where(is_held, k / (1 << HADAMARD_STEPS), 0.0)
                k, key_scale = quantize(hadamard(k, HADAMARD_STEPS))
                v, value_scale = quantize(tl.where(is_held, v, 0.0))
                key_scale = tl.where(is_lost, float("nan"), key_scale)
                tl.store(scales_of(start, slot, HEAD_DIM, BLOCK_SIZE), key_scale, is_kept)
                tl.store(scales_of(start + half, slot, HEAD_DIM, BLOCK_SIZE), value_scale, is_kept)
            else:
                k, v = tl.where(is_lost, float("nan"), k), tl.where(is_lost, 0.0, v)
            tl.store(start + slot * HEAD_DIM + dims, k, is_real)
            tl.store(start + half + slot * HEAD_DIM + dims, v, is_real)


def prepare_heads(
    queries: RawHeads | None, kv: KvWrite | None, metadata: BatchMetadata, dtype: torch.dtype
) -> list[torch.Tensor]:
    """Norm and rotate heads of one size. Write the keys and values, and return any queries."""
    keys, values, pool = kv or (None, None, None)
    shapes = [each.rows.shape for each in (queries, keys) if each]
    num_rows, most_heads, head_dim = max(shapes)
    out = queries.rows.new_empty(queries.rows.shape, dtype=dtype) if queries else None
    dims = tile_size(head_dim)
    lanes = max(_TILE_ELEMENTS // dims, 1)
    _prepare_heads[(triton.cdiv(num_rows * most_heads, lanes),)](
        *_arguments(queries), *_arguments(keys), *_arguments(values),
        out, pool, kv and kv.pool.stride(0),
        metadata.rotary_positions, metadata.ends, metadata.writes, metadata.tables, metadata.blocks,
        num_rows, shapes[0][1], shapes[-1][1], head_dim, kv and block_size_of(kv.pool, head_dim),
        count_hadamard_steps(head_dim), lanes, dims,
    )  # fmt: skip
    return [] if out is None else [out.flatten(1)]


def _arguments(raw: RawHeads | None) -> tuple[object, ...]:
    return (raw.rows, raw.rows.stride(0), raw.norm, raw.rope) if raw else (None,) * 4
