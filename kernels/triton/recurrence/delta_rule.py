"""The gated delta rule. A short chunk is scanned row by row, and a long one tile by tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.kernels.triton.batch_metadata import LONG_CHUNK_ROWS, LONG_TILE_ROWS, BatchMetadata
from baton.kernels.triton.dots import is_hopper, tile_size
from baton.kernels.triton.operands import DeltaRuleWork
from baton.kernels.triton.recurrence.delta_inputs import DeltaInputs, load_gates, load_head
from baton.kernels.triton.recurrence.delta_tiles import (
    SolvedTiles,
    advance_by_tiles,
    solve_delta_tiles,
)
from baton.kernels.triton.recurrence.paging import chunk_state, locate, pool_arguments, read, write

_LONG_CHUNK_ROWS = tl.constexpr(LONG_CHUNK_ROWS)


class _Tuning(NamedTuple):
    rows: int  # In a tile.
    columns: int  # Of a head's state, for each program.
    num_warps: int
    num_stages: int


@triton.jit
def _advanced(matrix, key, value, kept, strength):
    matrix *= kept
    return matrix + key[:, None] * (strength * (value - tl.sum(key[:, None] * matrix, 0)))[None, :]


@triton.jit
def _advance_by_rows(
    matrix, x, out, first, start, stop, head, columns,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    dims = tl.arange(0, matrix.shape[0])
    for n in range(start, stop):
        row = first + n
        query = load_head(x.q, x.q_stride, row, True, head // GROUP, dims, KEY_DIM)
        key = load_head(x.k, x.k_stride, row, True, head // GROUP, dims, KEY_DIM)
        value = load_head(x.v, x.v_stride, row, True, head, columns, VALUE_DIM)
        log_kept, strength = load_gates(x, row, True, head)
        key, value = key.to(tl.float32), value.to(tl.float32)
        matrix = _advanced(matrix, key, value, tl.exp(log_kept), strength)
        found = tl.sum(query.to(tl.float32)[:, None] * matrix, 0)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + columns, found, columns < VALUE_DIM)
    return matrix


@triton.jit
def _locate_matrix(
    pool, pages, starts, columns, is_row, PAGE: tl.constexpr, HAS_WHOLE_ROWS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """If no page ends within a row of the state, one look-up serves the whole row."""
    if HAS_WHOLE_ROWS:
        page = tl.load(pages + starts // PAGE, is_row, 0).to(tl.int64)
        rows = page * (PAGE // VALUE_DIM) + starts % PAGE // VALUE_DIM
        places = pool + (rows * VALUE_DIM)[:, None] + columns[None, :]
    else:
        is_real = is_row[:, None] & (columns < VALUE_DIM)[None, :]
        places = locate(pool, pages, starts[:, None] + columns[None, :], is_real, PAGE)
    return places


@triton.jit
def _scan_delta_rule(
    x, solved, out, states, blocks,
    pool, state_start, log_start, PAGE: tl.constexpr, LOG_ROW: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HAS_WHOLE_ROWS: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # The columns of a head's state are independent. A program keeps some of them in registers.
    PARTS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    first, count, source, log, num_replayed, _, saves, num_saves = chunk_state(
        states, program // (HEADS * PARTS)
    )
    if (count == 0) | ((count >= _LONG_CHUNK_ROWS) & (ROWS == 1)):
        return
    # Vectors are loaded with one axis. With two, Triton would lay out the state to suit them.
    head, dims = program // PARTS % HEADS, tl.arange(0, KEYS)
    columns = program % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    starts, is_read = state_start + (head * KEY_DIM + dims) * VALUE_DIM, is_dim & (source >= 0)
    places = _locate_matrix(
        pool, blocks + source, starts, columns, is_read, PAGE, HAS_WHOLE_ROWS, VALUE_DIM
    )
    matrix = tl.load(places, is_read[:, None] & is_column[None, :], 0.0)
    tl.debug_barrier()

    done = -num_replayed
    for save in range(num_saves + 1):
        stop = tl.load(blocks + saves + 2 * save, save < num_saves, count)
        pages = blocks + tl.load(blocks + saves + 2 * save + 1, save < num_saves, 0)
        for n in range(done + num_replayed, tl.minimum(stop, 0) + num_replayed):
            at = n * LOG_ROW + log_start + head * (KEY_DIM + VALUE_DIM + 2)
            key = read(pool, blocks + log, at + dims, is_dim, PAGE)
            value = read(pool, blocks + log, at + KEY_DIM + columns, is_column, PAGE)
            kept = read(pool, blocks + log, at + KEY_DIM + VALUE_DIM, True, PAGE)
            strength = read(pool, blocks + log, at + KEY_DIM + VALUE_DIM + 1, True, PAGE)
            matrix = _advanced(matrix, key, value, kept, strength)
        start = tl.maximum(done, 0)
        if ROWS == 1:
            matrix = _advance_by_rows(
                matrix, x, out, first, start, stop, head, columns, HEADS, GROUP, KEY_DIM, VALUE_DIM
            )
        else:
            matrix = advance_by_tiles(
                matrix, x, solved, out, first, start, stop, head, columns[None, :],
                HEADS, GROUP, KEY_DIM, VALUE_DIM, ROWS,
            )  # fmt: skip
        if save < num_saves:
            saved = _locate_matrix(
                pool, pages, starts, columns, is_dim, PAGE, HAS_WHOLE_ROWS, VALUE_DIM
            )
            tl.store(saved, matrix, is_dim[:, None] & is_column[None, :])
        done = stop


@triton.jit
def _log_delta_rule(
    x, states, blocks, pool, state_start, log_start, PAGE: tl.constexpr, LOG_ROW: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
):  # fmt: skip
    first, count, _, log, _, num_logged, _, _ = chunk_state(states, tl.program_id(0))
    head, dims = tl.program_id(1), tl.arange(0, DIMS)
    for n in range(num_logged):
        row = first + count - num_logged + n
        at = n * LOG_ROW + log_start + head * (KEY_DIM + VALUE_DIM + 2)
        key = load_head(x.k, x.k_stride, row, True, head // GROUP, dims, KEY_DIM)
        value = load_head(x.v, x.v_stride, row, True, head, dims, VALUE_DIM)
        log_kept, strength = load_gates(x, row, True, head)
        write(pool, blocks + log, at + dims, key, dims < KEY_DIM, PAGE)
        write(pool, blocks + log, at + KEY_DIM + dims, value, dims < VALUE_DIM, PAGE)
        write(pool, blocks + log, at + KEY_DIM + VALUE_DIM, tl.exp(log_kept), True, PAGE)
        write(pool, blocks + log, at + KEY_DIM + VALUE_DIM + 1, strength, True, PAGE)


def apply_delta_rule(
    work: DeltaRuleWork, metadata: BatchMetadata, dtype: torch.dtype
) -> torch.Tensor:
    """The matrix products are in the type of the keys, which the queries must share."""
    op, x, layout = work.op, DeltaInputs.of(work), work.pool.memory.layout
    num_heads, key_dim, value_dim = op.values.num_heads, op.keys.head_dim, op.values.head_dim
    heads = num_heads, num_heads // op.keys.num_heads, key_dim, value_dim
    out, keys = x.k.new_empty(len(x.k), op.out.width, dtype=dtype), tile_size(key_dim)
    shared = metadata.blocks, *pool_arguments(work.pool, op.layer), *heads
    edges = layout.block_bytes // 4, *layout.state_offsets
    has_whole_rows = all(edge % value_dim == 0 for edge in edges)

    def scan(states: torch.Tensor, solved: SolvedTiles | None, tuning: _Tuning) -> None:
        _scan_delta_rule[len(states) * num_heads * triton.cdiv(value_dim, tuning.columns),](
            x, solved, out, states, *shared, has_whole_rows, keys, tuning.rows, tuning.columns,
            num_warps=tuning.num_warps, num_stages=tuning.num_stages,
        )  # fmt: skip

    scan(metadata.states, None, _tune_rows(keys, value_dim))
    if len(metadata.long_states):
        tuning = _tune_tiles(keys, value_dim, x.k)
        weight_type = torch.float32 if x.k.dtype == torch.float32 else torch.float16
        solved = SolvedTiles(
            out.new_empty(len(out), num_heads, 2, tuning.rows, dtype=weight_type),
            out.new_empty(len(out), num_heads, dtype=torch.float32),
        )
        solve_delta_tiles[len(metadata.long_tiles), num_heads, LONG_TILE_ROWS // tuning.rows](
            x, solved, metadata.long_tiles, *heads[:3], keys, tuning.rows
        )
        scan(metadata.long_states, solved, tuning)
    if metadata.writes_logs:  # Several programs replay each logged key, so this waits for them.
        _log_delta_rule[len(metadata.states), num_heads](
            x, metadata.states, *shared, tile_size(max(key_dim, value_dim)), num_warps=1
        )
    return out


def _tune_rows(keys: int, value_dim: int) -> _Tuning:
    return _Tuning(1, min(tile_size(value_dim), 32), 4, 1)


def _tune_tiles(keys: int, value_dim: int, like: torch.Tensor) -> _Tuning:
    columns = min(tile_size(value_dim), 32)
    if like.dtype == torch.float32 or keys > 128:
        return _Tuning(16, 16, 8, 1)
    return _Tuning(LONG_TILE_ROWS, columns, 4, 3 if is_hopper(like.device) else 1)
