"""Kernels that work on each row separately: norms, activations, and RoPE with the KV write."""

import torch
import triton
import triton.language as tl

from baton.kernels.dtypes import Activation
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.dots import tile_size
from baton.kernels.triton.operands import DeviceNorm, HeadOptions

_TILE_ELEMENTS = 1024


@triton.jit
def _moments(x, is_real, eps, WIDTH: tl.constexpr, IS_CENTERED: tl.constexpr):
    """Return each row's mean, and the factor that normalizes it."""
    mean = tl.zeros([x.shape[0], 1], tl.float32)
    if IS_CENTERED:
        mean = tl.sum(x, 1)[:, None] / WIDTH
        x = tl.where(is_real, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)


@triton.jit
def _weigh(x, weight, bias, columns, is_real):
    x *= tl.load(weight + columns, is_real, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, is_real, 0.0)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def _norm(
    residual, update, weight, bias, out, num_rows, eps,
    WIDTH: tl.constexpr, IS_CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, is_real = rows * WIDTH + columns, (rows < num_rows) & (columns < WIDTH)
    x = tl.load(residual + at, is_real, 0.0)
    if update is not None:
        x += tl.load(update + at, is_real, 0.0).to(tl.float32)
        tl.store(residual + at, x, is_real)
    mean, factor = _moments(x, is_real, eps, WIDTH, IS_CENTERED)
    tl.store(out + at, _weigh((x - mean) * factor, weight, bias, columns, columns < WIDTH), is_real)


def normalize(
    residual: torch.Tensor, update: torch.Tensor | None, norm: DeviceNorm, dtype: torch.dtype
) -> torch.Tensor:
    """Add `update` to `residual` in place, and return the norm of the sum."""
    (num_rows, width), out = residual.shape, torch.empty_like(residual, dtype=dtype)
    columns = tile_size(width)
    rows = max(_TILE_ELEMENTS // columns, 1)
    _norm[(triton.cdiv(num_rows, rows),)](
        residual, update, norm.weight, norm.bias, out, num_rows, norm.eps,
        width, norm.is_centered, rows, columns, num_warps=8 if columns > 2048 else 4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    inputs, out, num_rows,
    WIDTH: tl.constexpr, KIND: tl.constexpr, IS_GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_real = (rows < num_rows) & (columns < WIDTH)
    source = inputs + rows * (2 * WIDTH if IS_GATED else WIDTH) + columns
    x = tl.load(source, is_real, 0.0).to(tl.float32)
    if KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    else:
        slope = x
        if KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y.
            slope = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        x /= 1 + tl.exp(tl.minimum(-slope, 80.0))
    if IS_GATED:
        x *= tl.load(source + WIDTH, is_real, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, x, is_real)


def activate(inputs: torch.Tensor, kind: Activation, is_gated: bool) -> torch.Tensor:
    """If gated, a row's first half is activated, and multiplies its second."""
    num_rows, width = len(inputs), inputs.shape[1] // (1 + is_gated)
    out, columns = inputs.new_empty(num_rows, width), min(tile_size(width), _TILE_ELEMENTS)
    rows = _TILE_ELEMENTS // columns
    grid = triton.cdiv(num_rows, rows), triton.cdiv(width, columns)
    _activate[grid](inputs, out, num_rows, width, kind, is_gated, rows, columns)
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _write_kv(
    qkv, queries, pool, block_stride, positions, ends, writes, tables, blocks, num_rows,
    frequencies, rope_scale, query_weight, query_bias, key_weight, key_bias, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    IS_CENTERED: tl.constexpr, LANES: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    # A lane is one head of one row: a query, a key or a value.
    lanes = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    rows, heads = lanes // (HEADS + 2 * KV_HEADS), lanes % (HEADS + 2 * KV_HEADS)
    is_row, is_query, is_value = rows < num_rows, heads < HEADS, heads >= HEADS + KV_HEADS
    dims = tl.arange(0, DIMS)[None, :]
    is_dim, is_low = dims < HEAD_DIM, dims < HEAD_DIM // 2
    is_real = is_row & is_dim
    partners = tl.where(is_low, dims + HEAD_DIM // 2, dims - HEAD_DIM // 2)
    raw = tl.load(qkv + lanes * HEAD_DIM + dims, is_real, 0.0).to(tl.float32)
    x, partner = raw, tl.load(qkv + lanes * HEAD_DIM + partners, is_real, 0.0).to(tl.float32)

    if query_weight is not None or key_weight is not None:
        mean, factor = _moments(x, is_real, eps, HEAD_DIM, IS_CENTERED)
        unit, other = (x - mean) * factor, (partner - mean) * factor
        if query_weight is not None:
            x = tl.where(is_query, _weigh(unit, query_weight, query_bias, dims, is_dim), x)
            weighed = _weigh(other, query_weight, query_bias, partners, is_dim)
            partner = tl.where(is_query, weighed, partner)
        if key_weight is not None:
            x = tl.where(is_query, x, _weigh(unit, key_weight, key_bias, dims, is_dim))
            weighed = _weigh(other, key_weight, key_bias, partners, is_dim)
            partner = tl.where(is_query, partner, weighed)
    if frequencies is not None:
        turns = tl.load(frequencies + tl.minimum(dims, partners), is_dim, 0.0)
        angles = tl.load(positions + rows, is_row, 0).to(tl.float32) * turns
        x = (x * tl.cos(angles) + tl.where(is_low, -partner, partner) * tl.sin(angles)) * rope_scale
    x = tl.where(is_value, raw, x)
    if pool.dtype.element_ty == tl.float16:  # Clamp by comparisons, which preserve NaN.
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    tl.store(queries + (rows * HEADS + heads) * HEAD_DIM + dims, x, is_real & is_query)

    is_kept = (heads >= HEADS) & (tl.load(writes + rows, is_row, 0) != 0)
    place = tl.load(ends + rows, is_kept, 1) - 1
    block = tl.load(blocks + tl.load(tables + rows, is_kept, 0) + place // BLOCK_SIZE, is_kept, 0)
    plane = tl.where(is_value, 2 * (heads - HEADS - KV_HEADS) + 1, 2 * (heads - HEADS))
    slot = place % BLOCK_SIZE
    inside = tl.where(is_value, slot * HEAD_DIM + dims, dims * BLOCK_SIZE + slot)
    start = block.to(tl.int64) * block_stride + plane * (HEAD_DIM * BLOCK_SIZE)
    tl.store(pool + start + inside, x, is_kept & is_dim)


def write_kv(
    qkv: torch.Tensor, options: HeadOptions, pool: torch.Tensor, metadata: BatchMetadata
) -> torch.Tensor:
    """Norm and rotate the heads, write keys and values to one layer's pool, and return queries."""
    num_rows, num_kv_heads, head_dim = len(qkv), pool.shape[1], options.head_dim
    all_heads, dims = qkv.shape[1] // head_dim, tile_size(head_dim)
    queries = pool.new_empty(num_rows, all_heads - 2 * num_kv_heads, head_dim)
    norms = options.query_norm, options.key_norm
    vectors = [part for n in norms for part in ((n.weight, n.bias) if n else (None, None))]
    norm, lanes = norms[0] or norms[1], max(_TILE_ELEMENTS // dims, 1)
    _write_kv[(triton.cdiv(num_rows * all_heads, lanes),)](
        qkv, queries, pool, pool.stride(0),
        metadata.positions, metadata.ends, metadata.writes, metadata.tables, metadata.blocks,
        num_rows, options.frequencies, options.rope_scale, *vectors, norm.eps if norm else 0.0,
        queries.shape[1], num_kv_heads, head_dim, pool.shape[3] // head_dim,
        bool(norm and norm.is_centered), lanes, dims,
    )  # fmt: skip
    return queries
