"""The kernels of the ops that have a state, which they read and save in the pool's pages.

A save may overwrite its source, and a log is rewritten after it is replayed. Programs run in any
order, so in each launch only the program that reads a number may write it, after a barrier.
"""

import torch
import triton
import triton.language as tl

from baton.kernels.triton.batch_metadata import BatchMetadata, ChunkState
from baton.kernels.triton.dots import tile_size
from baton.kernels.triton.operands import ConvolveWork, DeltaRuleWork, StatePool
from baton.kernels.triton.rowwise import activated, sigmoid

_NUM_FIELDS = tl.constexpr(len(ChunkState._fields))
_CONVOLVED_ELEMENTS = 2048
_STATE_COLUMNS = 16  # Narrow tiles give a single prompt enough programs to fill a card.
_STATE_ELEMENTS_PER_WARP = 2048


@triton.jit
def _chunk_state(states, chunk):
    """The fields of a `ChunkState`."""
    at = states + chunk * _NUM_FIELDS
    return (
        tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def _locate(pool, pages, numbers, is_real, PAGE: tl.constexpr):
    """Pointers to numbers of a state or a log. A page may end anywhere among them."""
    return pool + tl.load(pages + numbers // PAGE, is_real, 0).to(tl.int64) * PAGE + numbers % PAGE


@triton.jit
def _read(pool, pages, numbers, is_real, PAGE: tl.constexpr):
    return tl.load(_locate(pool, pages, numbers, is_real, PAGE), is_real, 0.0)


@triton.jit
def _write(pool, pages, numbers, values, is_real, PAGE: tl.constexpr):
    tl.store(_locate(pool, pages, numbers, is_real, PAGE), values, is_real)


@triton.jit
def _earlier_rows(
    pool, blocks, source, log, num_replayed, in_state, in_log, places, is_real,
    PAGE: tl.constexpr, LOG_ROW: tl.constexpr, DIM: tl.constexpr, HISTORY: tl.constexpr,
):  # fmt: skip
    """A convolution's inputs at those `places` that precede the chunk, and zero at the others."""
    logged = places + num_replayed
    is_logged = is_real & (places < 0) & (logged >= 0)
    is_saved = is_real & (logged < 0) & (source >= 0)
    found = _read(pool, blocks + log, tl.maximum(logged, 0) * LOG_ROW + in_log, is_logged, PAGE)
    return found + _read(pool, blocks + source, in_state + (logged + HISTORY) * DIM, is_saved, PAGE)


@triton.jit
def _convolve(
    inputs, stride, taps, bias, out, limit, slope, tiles, chunks, states, blocks,
    pool, state_start, log_start, PAGE: tl.constexpr, LOG_ROW: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, HISTORY: tl.constexpr, KIND: tl.constexpr,
    ROWS: tl.constexpr, TAIL: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A tile has at least `HISTORY` rows or a whole chunk, so only a chunk's first reads its state.
    tile = tiles + 2 * tl.program_id(0)
    row, num_rows = tl.load(tile), tl.load(tile + 1)
    if num_rows == 0:
        return
    first, count, source, log, num_replayed, num_logged, saves, num_saves = _chunk_state(
        states, tl.load(chunks + row)
    )
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    lanes, is_column = tl.arange(0, ROWS)[:, None], columns < WIDTH
    own, is_real = inputs + first * stride + columns, (lanes < num_rows) & is_column
    in_state = state_start + columns // DIM * (HISTORY * DIM) + columns % DIM
    in_log = log_start + columns

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        places = row - first + lanes + (tap - HISTORY)
        x = tl.load(own + places * stride, is_real & (places >= 0), 0.0).to(tl.float32)
        if tap < HISTORY:  # noqa: SIM102 (The first test is made when compiling.)
            if row == first:
                x += _earlier_rows(
                    pool, blocks, source, log, num_replayed, in_state, in_log,
                    lanes + (tap - HISTORY), is_real, PAGE, LOG_ROW, DIM, HISTORY,
                )  # fmt: skip
        sums += x * tl.load(taps + tap * WIDTH + columns, is_column, 0.0)
    if bias is not None:
        sums += tl.load(bias + columns, is_column, 0.0)
    at = (row + lanes).to(tl.int64) * WIDTH + columns
    tl.store(out + at, activated(sums, limit, slope, KIND), is_real)

    if row == first:
        ages = tl.arange(0, TAIL)[:, None]
        is_kept = (ages < HISTORY) & is_column
        for save in range(num_saves):
            kept = tl.load(blocks + saves + 2 * save) - HISTORY + ages
            tail = tl.load(own + kept.to(tl.int64) * stride, is_kept & (kept >= 0), 0.0)
            tail = tail.to(tl.float32) + _earlier_rows(
                pool, blocks, source, log, num_replayed, in_state, in_log, kept, is_kept,
                PAGE, LOG_ROW, DIM, HISTORY,
            )  # fmt: skip
            pages = blocks + tl.load(blocks + saves + 2 * save + 1)
            tl.debug_barrier()
            _write(pool, pages, in_state + ages * DIM, tail, is_kept, PAGE)
        tl.debug_barrier()
        for n in range(num_logged):
            entry = tl.load(own + (count - num_logged + n).to(tl.int64) * stride, is_column, 0.0)
            _write(pool, blocks + log, n * LOG_ROW + in_log, entry, is_column, PAGE)


def convolution_tile_rows(num_taps: int) -> int:
    return tile_size(num_taps - 1)


def convolve(work: ConvolveWork, metadata: BatchMetadata, dtype: torch.dtype) -> torch.Tensor:
    op, x, history = work.op, work.x, len(work.taps) - 1
    out, tail = x.new_empty(x.shape, dtype=dtype), triton.next_power_of_2(max(history, 1))
    size, width = convolution_tile_rows(len(work.taps)), x.shape[1]
    for rows, tiles in (1, metadata.single_tiles), (size, metadata.row_tiles[size]):
        if len(tiles):
            columns = min(tile_size(width), max(_CONVOLVED_ELEMENTS // max(rows, tail, 4), 16))
            _convolve[len(tiles), triton.cdiv(width, columns)](
                x, x.stride(0), work.taps, work.bias, out,
                float(op.activation.limit), float(op.activation.slope),
                tiles, metadata.chunks, metadata.states, metadata.blocks,
                *_arguments(work.pool, op.layer), width, op.state_shape[2], history,
                op.activation.kind, rows, tail, columns,
            )  # fmt: skip
    return out


@triton.jit
def _load_head(x, stride, row, head, dims, DIM: tl.constexpr):
    return tl.load(x + row * stride + head * DIM + dims, dims < DIM, 0.0).to(tl.float32)


@triton.jit
def _gates(decays, decay_stride, strengths, strength_stride, row, head, rate, bias):
    """The share of the state that a row keeps, and the strength of its update."""
    decay = tl.load(decays + row * decay_stride + head).to(tl.float32) + bias
    small = tl.exp(-tl.abs(decay))
    # Adding 1 would round away the slow decays, which decide how long a head remembers.
    log1p = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    strength = tl.load(strengths + row * strength_stride + head).to(tl.float32)
    return tl.exp(-rate * (tl.maximum(decay, 0.0) + log1p)), sigmoid(strength)


@triton.jit
def _advanced(matrix, key, value, kept, strength):
    matrix *= kept
    return matrix + key * (strength * (value - tl.sum(key * matrix, 0)[None, :]))


@triton.jit
def _scan_delta_rule(
    queries, query_stride, out, keys, key_stride, values, value_stride,
    decays, decay_stride, strengths, strength_stride, rates, biases, states, blocks,
    pool, state_start, log_start, PAGE: tl.constexpr, LOG_ROW: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # The columns of a head's state are independent. A program keeps some of them in registers.
    first, count, source, log, num_replayed, _, saves, num_saves = _chunk_state(
        states, tl.program_id(0)
    )
    if count == 0:
        return
    head, dims = tl.program_id(1), tl.arange(0, KEYS)[:, None]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    in_state = state_start + (head * KEY_DIM + dims) * VALUE_DIM + columns
    matrix = _read(pool, blocks + source, in_state, is_dim & is_column & (source >= 0), PAGE)
    tl.debug_barrier()
    rate, bias = tl.load(rates + head), tl.load(biases + head)

    done = -num_replayed
    for save in range(num_saves + 1):
        stop = tl.load(blocks + saves + 2 * save, save < num_saves, count)
        for n in range(done + num_replayed, tl.minimum(stop, 0) + num_replayed):
            at = n * LOG_ROW + log_start + head * (KEY_DIM + VALUE_DIM + 2)
            key = _read(pool, blocks + log, at + dims, is_dim, PAGE)
            value = _read(pool, blocks + log, at + KEY_DIM + columns, is_column, PAGE)
            kept = _read(pool, blocks + log, at + KEY_DIM + VALUE_DIM, True, PAGE)
            strength = _read(pool, blocks + log, at + KEY_DIM + VALUE_DIM + 1, True, PAGE)
            matrix = _advanced(matrix, key, value, kept, strength)
        for n in range(tl.maximum(done, 0), stop):
            row = first + n
            query = _load_head(queries, query_stride, row, head // GROUP, dims, KEY_DIM)
            key = _load_head(keys, key_stride, row, head // GROUP, dims, KEY_DIM)
            value = _load_head(values, value_stride, row, head, columns, VALUE_DIM)
            kept, strength = _gates(
                decays, decay_stride, strengths, strength_stride, row, head, rate, bias
            )
            matrix = _advanced(matrix, key, value, kept, strength)
            found = tl.sum(query * matrix, 0)[None, :]
            tl.store(out + (row * HEADS + head) * VALUE_DIM + columns, found, is_column)
        if save < num_saves:
            pages = blocks + tl.load(blocks + saves + 2 * save + 1)
            _write(pool, pages, in_state, matrix, is_dim & is_column, PAGE)
        done = stop


@triton.jit
def _log_delta_rule(
    keys, key_stride, values, value_stride,
    decays, decay_stride, strengths, strength_stride, rates, biases, states, blocks,
    pool, state_start, log_start, PAGE: tl.constexpr, LOG_ROW: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
):  # fmt: skip
    first, count, _, log, _, num_logged, _, _ = _chunk_state(states, tl.program_id(0))
    head, dims = tl.program_id(1), tl.arange(0, DIMS)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    for n in range(num_logged):
        row = first + count - num_logged + n
        at = n * LOG_ROW + log_start + head * (KEY_DIM + VALUE_DIM + 2)
        key = _load_head(keys, key_stride, row, head // GROUP, dims, KEY_DIM)
        value = _load_head(values, value_stride, row, head, dims, VALUE_DIM)
        kept, strength = _gates(
            decays, decay_stride, strengths, strength_stride, row, head, rate, bias
        )
        _write(pool, blocks + log, at + dims, key, dims < KEY_DIM, PAGE)
        _write(pool, blocks + log, at + KEY_DIM + dims, value, dims < VALUE_DIM, PAGE)
        _write(pool, blocks + log, at + KEY_DIM + VALUE_DIM, kept, True, PAGE)
        _write(pool, blocks + log, at + KEY_DIM + VALUE_DIM + 1, strength, True, PAGE)


def apply_delta_rule(
    work: DeltaRuleWork, metadata: BatchMetadata, dtype: torch.dtype
) -> torch.Tensor:
    op, (queries, *others) = work.op, work.inputs
    num_heads, key_dim, value_dim = op.values.num_heads, op.keys.head_dim, op.values.head_dim
    out, keys = queries.new_empty(len(queries), op.out.width, dtype=dtype), tile_size(key_dim)
    arguments = (
        *(part for rows in others for part in (rows, rows.stride(0))),
        work.decay_rates, work.decay_biases, metadata.states, metadata.blocks,
        *_arguments(work.pool, op.layer),
        num_heads, num_heads // op.keys.num_heads, key_dim, value_dim,
    )  # fmt: skip
    grid = len(metadata.states), num_heads
    _scan_delta_rule[*grid, triton.cdiv(value_dim, _STATE_COLUMNS)](
        queries, queries.stride(0), out, *arguments, keys, _STATE_COLUMNS,
        num_warps=min(triton.cdiv(keys * _STATE_COLUMNS, _STATE_ELEMENTS_PER_WARP), 8),
    )  # fmt: skip
    if metadata.writes_logs:  # Several programs replay each logged key, so this waits for them.
        _log_delta_rule[grid](*arguments, tile_size(max(key_dim, value_dim)), num_warps=1)
    return out


def _arguments(pool: StatePool, layer: int) -> tuple[object, ...]:
    layout = pool.memory.layout
    starts = layout.state_offsets[layer], layout.log_offsets[layer]
    return pool.floats, *starts, layout.block_bytes // 4, layout.log_offsets[-1]
