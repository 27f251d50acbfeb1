"""The causal convolution along a sequence. Its state is the sequence's latest rows."""

import torch
import triton
import triton.language as tl

from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.dots import tile_size
from baton.kernels.triton.operands import ConvolveWork
from baton.kernels.triton.recurrence.paging import chunk_state, pool_arguments, read, write
from baton.kernels.triton.rowwise import activated

_COLUMNS, _COLUMNS_PER_WARP = 128, 128


@triton.jit
def _rows_before(
    place, own, stride, is_column, pool, blocks, source, log, num_replayed, in_state, in_log,
    PAGE: tl.constexpr, LOG_ROW: tl.constexpr, DIM: tl.constexpr, HISTORY: tl.constexpr,
):  # fmt: skip
    """The inputs that precede a `place` in a chunk. Each is in the chunk, the log or the state."""
    rows = ()
    for n in tl.static_range(HISTORY):
        at = place + (n - HISTORY)
        logged = at + num_replayed
        pages = blocks + tl.where(logged >= 0, log, source)
        numbers = tl.where(
            logged >= 0, in_log + logged * LOG_ROW, in_state + (logged + HISTORY) * DIM
        )
        is_stored = (at < 0) & ((logged >= 0) | (source >= 0))
        x = tl.load(own + at.to(tl.int64) * stride, is_column & (at >= 0), 0.0).to(tl.float32)
        x += read(pool, pages, numbers, is_column & is_stored, PAGE)
        rows += (x,)  # type: ignore[assignment]
    return rows


@triton.jit
def _convolve(
    inputs, stride, taps, bias, out, limit, slope, eps, norm_weight, tiles, chunks, states, blocks,
    pool, state_start, log_start, PAGE: tl.constexpr, LOG_ROW: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, HISTORY: tl.constexpr, KIND: tl.constexpr,
    NORMED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A tile has at least `HISTORY` rows or a whole chunk, so only a chunk's first reads its state.
    tile = tiles + 2 * tl.program_id(0)
    row, num_rows = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    if num_rows == 0:
        return
    start, lanes = tl.program_id(1) * STEP, tl.arange(0, COLUMNS)
    columns, is_column = start + lanes, (lanes < STEP) & (start + lanes < WIDTH)
    # Rows are separate vectors, so that each is loaded once and a thread keeps its columns.
    rows, weights = (), ()
    for n in tl.static_range(ROWS):
        x = tl.load(inputs + (row + n) * stride + columns, is_column & (n < num_rows), 0.0)
        rows += (x,)  # type: ignore[assignment]
    for tap in tl.static_range(HISTORY + 1):
        weight = tl.load(taps + tap * WIDTH + columns, is_column, 0.0)
        weights += (weight,)  # type: ignore[assignment]
    offsets = tl.zeros([COLUMNS], tl.float32)
    if bias is not None:
        offsets = tl.load(bias + columns, is_column, 0.0)
    if norm_weight is not None:
        factors = tl.load(norm_weight + columns, is_column & (start < NORMED), 0.0)
    first, count, source, log, num_replayed, num_logged, saves, num_saves = chunk_state(
        states, tl.load(chunks + row)
    )
    own, in_log = inputs + first * stride + columns, log_start + columns
    in_state = state_start + columns // DIM * (HISTORY * DIM) + columns % DIM
    rows = _rows_before(
        (row - first).to(tl.int32), own, stride, is_column, pool, blocks, source, log,
        num_replayed, in_state, in_log, PAGE, LOG_ROW, DIM, HISTORY,
    ) + rows  # fmt: skip
    for n in tl.static_range(ROWS):
        if n < num_rows:
            sums = offsets
            for tap in tl.static_range(HISTORY + 1):
                sums += rows[n + tap] * weights[tap]
            sums = activated(sums, limit, slope, KIND)
            if norm_weight is not None:
                squares = tl.sum(tl.where(is_column, sums * sums, 0.0))
                sums *= tl.where(start < NORMED, factors * tl.rsqrt(squares / DIM + eps), 1.0)
            tl.store(out + (row + n) * WIDTH + columns, sums, is_column)

    if row == first:
        for save in range(num_saves):
            pages = blocks + tl.load(blocks + saves + 2 * save + 1)
            tail = _rows_before(
                tl.load(blocks + saves + 2 * save), own, stride, is_column, pool, blocks, source,
                log, num_replayed, in_state, in_log, PAGE, LOG_ROW, DIM, HISTORY,
            )  # fmt: skip
            tl.debug_barrier()
            for age in tl.static_range(HISTORY):
                write(pool, pages, in_state + age * DIM, tail[age], is_column, PAGE)
        tl.debug_barrier()
        for number in range(num_logged):
            entry = tl.load(own + (count - num_logged + number).to(tl.int64) * stride, is_column)
            write(pool, blocks + log, number * LOG_ROW + in_log, entry, is_column, PAGE)


def convolution_tile_rows(num_taps: int) -> int:
    return tile_size(num_taps - 1)


def convolve(work: ConvolveWork, metadata: BatchMetadata, dtype: torch.dtype) -> torch.Tensor:
    op, x, size = work.op, work.x, convolution_tile_rows(len(work.taps))
    out, width = x.new_empty(x.shape, dtype=dtype), x.shape[1]
    dim, normed = op.state_shape[2], 0 if work.norm_weight is None else len(work.norm_weight)
    step = dim if normed else _COLUMNS  # A program that normalizes has a whole head.
    columns = tile_size(step)
    for rows, tiles in (1, metadata.single_tiles), (size, metadata.row_tiles[size]):
        if len(tiles):
            _convolve[len(tiles), triton.cdiv(width, step)](
                x, x.stride(0), work.taps, work.bias, out,
                float(op.activation.limit), float(op.activation.slope), work.eps, work.norm_weight,
                tiles, metadata.chunks, metadata.states, metadata.blocks,
                *pool_arguments(work.pool, op.layer), width, dim, len(work.taps) - 1,
                op.activation.kind, normed, rows, step, columns,
                num_warps=min(triton.cdiv(columns, _COLUMNS_PER_WARP), 8),
            )  # fmt: skip
    return out
