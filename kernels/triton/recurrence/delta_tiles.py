"""The delta rule on a tile of rows at once, as matrix products.

This is the chunkwise form of "Gated Delta Networks" (Yang, Kautz and Hatamizadeh). Each row `i`
adds `outer(k[i], u[i])` to the state. Let `S` be the state before the tile, `g` the running sum of
the logarithms of the shares kept, `b` the strengths, and `D[i, j] = exp(g[i] - g[j])` for `j <= i`:

    U = T @ (V - exp(g) * K @ S)    where T = inverse(I + below_diagonal(b * D * K @ K.T)) @ diag(b)
    out = exp(g) * Q @ S + P @ U    where P = D * Q @ K.T
    S = exp(g[-1]) * S + K.T @ (D[-1] * U)

`T` and `P` do not depend on `S`, so all tiles compute them in parallel. They are triangular, so a
square on their diagonal is the `T` or `P` of those rows alone. A save can thus cut a tile anywhere.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.kernels.triton.dots import dot
from baton.kernels.triton.recurrence.delta_inputs import load_gates, load_head

# A share of exp(-20) is as good as none. Lower ones would round later rows' decays out of `g`.
_LEAST_LOG_KEPT = tl.constexpr(-20.0)


class SolvedTiles(NamedTuple):
    # [row, head, (T, P), row in the tile]. They are at most about 1, so float16 serves bfloat16.
    weights: torch.Tensor
    log_kept: torch.Tensor  # `g`, as [row, head]


@triton.jit
def _product(a, b):
    return dot(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32))


@triton.jit
def _mix_rows(weights, rows, sums, DTYPE: tl.constexpr):
    """When keys are alike the terms largely cancel, so bfloat16's errors would grow fivefold."""
    if tl.bfloat16 == DTYPE:
        sums = tl.dot(weights.to(tl.float32), rows, sums, input_precision="tf32")
    else:
        sums = dot(weights, rows.to(DTYPE), sums)
    return sums


@triton.jit
def _invert(below, ROWS: tl.constexpr):
    """The inverse of `I + below`. Each step joins pairs of inverted squares on the diagonal.

    A power series would take as many products, but its terms grow huge when keys are alike.
    """
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -below, 0.0)).to(below.dtype)
    for level in tl.static_range(1, ROWS.bit_length() - 1):
        corners = tl.where((i ^ j) >> level == 1, -below, 0.0).to(below.dtype)
        left = _product(inverse, corners).to(below.dtype)
        inverse = dot(left, inverse, inverse.to(tl.float32)).to(below.dtype)
    return inverse


@triton.jit
def solve_delta_tiles(
    x, solved, tiles,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    # The list's tiles may be several times as long as ours.
    head, tile, skipped = tl.program_id(1), tiles + 2 * tl.program_id(0), tl.program_id(2) * ROWS
    first, num_rows = tl.load(tile).to(tl.int64) + skipped, tl.load(tile + 1) - skipped
    if num_rows <= 0:
        return
    lanes, dims = tl.arange(0, ROWS), tl.arange(0, KEYS)[None, :]
    i, j = lanes[:, None], lanes[None, :]
    rows, is_row = first + i, i < num_rows
    queries = load_head(x.q, x.q_stride, rows, is_row, head // GROUP, dims, KEY_DIM)
    keys = load_head(x.k, x.k_stride, rows, is_row, head // GROUP, dims, KEY_DIM)
    log_kept, strengths = load_gates(x, first + lanes, lanes < num_rows, head)
    log_kept = tl.cumsum(tl.where(log_kept < _LEAST_LOG_KEPT, _LEAST_LOG_KEPT, log_kept), 0)
    tl.store(solved.log_kept + (first + lanes) * HEADS + head, log_kept, lanes < num_rows)

    kept = tl.exp(tl.where(j <= i, log_kept[:, None] - log_kept[None, :], -float("inf")))
    at = solved.weights + (rows * HEADS + head) * (2 * ROWS) + j
    tl.store(at + ROWS, _product(queries, tl.trans(keys)) * kept, is_row)
    below = tl.where(j < i, _product(keys, tl.trans(keys)) * kept * strengths[:, None], 0.0)
    tl.store(at, _invert(below.to(at.dtype.element_ty), ROWS) * strengths[None, :], is_row)


@triton.jit
def advance_by_tiles(
    matrix, x, solved, out, first, start, stop, head, columns,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Take some columns of a head's state through the rows of a chunk from `start` to `stop`."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    dims = tl.arange(0, matrix.shape[0])[None, :]
    dtype: tl.constexpr = x.k.dtype.element_ty
    logs = solved.log_kept + first * HEADS + head
    before = tl.load(logs + (start - 1) * HEADS, (start % ROWS > 0) & (start < stop), 0.0)
    for tile in range(tl.where(start < stop, start // ROWS * ROWS, stop), stop, ROWS):
        rows, is_row = first + tile + i, (tile + i >= start) & (tile + i < stop)
        queries = load_head(x.q, x.q_stride, rows, is_row, head // GROUP, dims, KEY_DIM)
        keys = load_head(x.k, x.k_stride, rows, is_row, head // GROUP, dims, KEY_DIM)
        values = load_head(x.v, x.v_stride, rows, is_row, head, columns, VALUE_DIM)
        at = solved.weights + (rows * HEADS + head) * (2 * ROWS) + j
        mixing, scores = tl.load(at, is_row, 0.0), tl.load(at + ROWS, is_row, 0.0)
        log_kept = tl.load(logs + (tile + i) * HEADS, is_row, 0.0)
        last = tl.load(logs + (tl.minimum(tile + ROWS, stop) - 1) * HEADS)
        kept = tl.exp(tl.where(is_row, log_kept - before, 0.0))

        state = matrix.to(dtype)
        errors = values.to(tl.float32) - kept * _product(keys, state)
        updates = _mix_rows(mixing, errors, tl.zeros_like(errors), dtype)
        remaining = (updates * tl.exp(last - log_kept)).to(dtype)
        matrix = dot(tl.trans(keys), remaining, matrix * tl.exp(last - before))
        found = _mix_rows(scores, updates, kept * _product(queries, state), dtype)
        places = (rows * HEADS + head) * VALUE_DIM + columns
        tl.store(out + places, found, is_row & (columns < VALUE_DIM))
        before = 0.0
    return matrix
