"""Turns a tile of codes into weights, in the registers where a matrix instruction takes them.

`pack_bits` orders the codes so that none has to change threads. Triton sees that only if a tile is
made of loads, constants and views: a shift by a `tl.arange` would send it through shared memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from baton.kernels.matrices import MXFP4
from baton.kernels.triton.dots import IS_INTERPRETED
from baton.kernels.triton.operands import CODED_COLUMNS, DeviceMatrix


@triton.jit
def _load_step(plane, rows, step, ROW_SIZE: tl.constexpr, STEP_SIZE: tl.constexpr):
    return tl.load(plane + rows * ROW_SIZE + step * STEP_SIZE + tl.arange(0, STEP_SIZE)[None, :])


@triton.jit
def _load_pairs(plane, rows, step, COLUMNS: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr):
    """A word for each two columns. Each half has a code in its low bits, and junk above them."""
    ROWS: tl.constexpr = rows.shape[0]
    RUN: tl.constexpr = 4 if BITS > 4 else BITS
    words = _load_step(plane, rows, step, COLUMNS * BITS // 32, DEPTH * BITS // 32)
    words = tl.permute(tl.reshape(words, [ROWS, DEPTH * BITS // 128 // RUN, 4, RUN]), [0, 1, 3, 2])
    words = tl.reshape(words, [ROWS, DEPTH * BITS // 128, 4])
    for level in tl.static_range(4):
        if (8 >> level) >= BITS:
            words = tl.permute(tl.join(words, words >> (8 >> level)), [0, 1, 3, 2])
            words = tl.reshape(words, [ROWS, words.shape[1] * 2, 4])
    return tl.reshape(words, [ROWS, DEPTH // 2])


@triton.jit
def _both(BITS: tl.constexpr):
    """These 16 bits in both halves of a word."""
    return tl.full([1, 1, 1], BITS * 0x10001 - (BITS >> 15 << 32), tl.int32)


@triton.jit
def _twice(x):
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [x], tl.int32, True, 1
    )


@triton.jit
def _fma(a, b, c):
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _plus_128(pairs, MASK: tl.constexpr):
    """The last bit of 128 in bfloat16 is worth 1, so setting a code's bits there adds it."""
    code: tl.constexpr = "lop3.b32 $0, $1, $2, 0x43004300, 0xEA;"
    return tl.inline_asm_elementwise(code, "=r,r,r", [pairs, _both(MASK)], tl.int32, True, 1)


@triton.jit
def _scale_in_bfloat16(
    pairs, scales, offsets, BITS: tl.constexpr, LEAST: tl.constexpr, IS_FP4: tl.constexpr
):
    """Works on both codes of a pair at once, with NVIDIA's instructions."""
    zero = _both(0x8000)
    if IS_FP4:  # With its bits in a bfloat16's places, a number is 2**126 times too small.
        moved = ((pairs & _both(15)) * (1 << 6 | 1 << 12)) & _both(0x81C0)
        values, scales = _fma(moved, _both(0x7E80), zero), scales * (2 / 127)
    elif BITS == 8:  # The sign's bit doubles the 128 that is taken off again.
        values = _fma(_plus_128(pairs, 128), _both(0xBF80), _plus_128(pairs, 127))
    else:
        values = _fma(_plus_128(pairs, (1 << BITS) - 1), _both(0x3F80), _both(0xC300 - LEAST))
    weights = _fma(values, _twice(scales), zero if offsets is None else _twice(offsets))
    code: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    halves = tl.inline_asm_elementwise(code, "=h,=h,r", [weights], (tl.bfloat16,) * 2, True, 1)
    return tl.join(halves[0], halves[1])


@triton.jit
def _scale_in_float32(fields, scales, offsets, levels, BITS: tl.constexpr, LEAST: tl.constexpr):
    codes = (fields ^ 128 if BITS == 8 else fields) & ((1 << BITS) - 1)
    if levels is None:  # The trick of `_plus_128`, with 2**23. A conversion is far slower.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 - LEAST)
    else:
        values = tl.load(levels + codes)
    return values * scales if offsets is None else values * scales + offsets


@triton.jit
def load_weights(
    codes, high_bits, scales, offsets, levels, rows, step,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, LEAST: tl.constexpr,
    IS_PAIRWISE: tl.constexpr, IS_FP4: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`DEPTH` columns of some rows. `rows` is a column of their numbers."""
    pairs = _load_pairs(codes, rows, step, COLUMNS, 8 if BITS == 8 else 4, DEPTH)
    if high_bits is not None:
        high = _load_pairs(high_bits, rows, step, COLUMNS, BITS - 4, DEPTH)
        pairs = pairs & 0x000F000F | (high << 4) & ~0x000F000F
    pairs = tl.reshape(pairs, [rows.shape[0], DEPTH // GROUP, GROUP // 2])
    scales = _load_step(scales, rows, step, COLUMNS // GROUP, DEPTH // GROUP)
    scales = scales.to(tl.float32)[:, :, None]
    if offsets is not None:
        offsets = _load_step(offsets, rows, step, COLUMNS // GROUP, DEPTH // GROUP)
        offsets = offsets.to(tl.float32)[:, :, None]
    if IS_PAIRWISE:
        weights = _scale_in_bfloat16(pairs, scales, offsets, BITS, LEAST, IS_FP4)
    else:
        even = _scale_in_float32(pairs, scales, offsets, levels, BITS, LEAST)
        weights = tl.join(
            even, _scale_in_float32(pairs >> 16, scales, offsets, levels, BITS, LEAST)
        )
    return tl.reshape(weights, [rows.shape[0], DEPTH])


@triton.jit(do_not_specialize=["top", "num_rows"])
def _expand(
    codes, high_bits, scales, offsets, levels, out, top, num_rows,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr,
    LEAST: tl.constexpr, IS_PAIRWISE: tl.constexpr, IS_FP4: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    block, step = tl.program_id(0) // (COLUMNS // DEPTH), tl.program_id(0) % (COLUMNS // DEPTH)
    rows = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weights = load_weights(
        codes, high_bits, scales, offsets, levels, top + tl.minimum(rows, num_rows - 1), step,
        COLUMNS, GROUP, BITS, LEAST, IS_PAIRWISE, IS_FP4, DEPTH,
    )  # fmt: skip
    columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + rows * WIDTH + columns, weights, (rows < num_rows) & (columns < WIDTH))


def expand(matrix: DeviceMatrix, top: int, out: torch.Tensor) -> None:
    """Fill `out` with the rows of the matrix from `top` on."""
    num_programs = triton.cdiv(len(out), 32) * triton.cdiv(matrix.width, CODED_COLUMNS)
    _expand[(num_programs,)](
        *matrix.planes, out, top, len(out), matrix.width, **coding_of(matrix, out.dtype),
        DEPTH=CODED_COLUMNS, ROWS=32,
    )  # fmt: skip


def coding_of(matrix: DeviceMatrix, dtype: torch.dtype) -> dict[str, Any]:
    """The constants of `load_weights`, for weights that are wanted as `dtype`."""
    layout = matrix.layout
    has_pairs = dtype == torch.bfloat16 and not (IS_INTERPRETED or torch.version.hip)
    return {
        "COLUMNS": matrix.width + -matrix.width % CODED_COLUMNS,
        "GROUP": layout and layout.group_size,
        "BITS": layout and layout.bits,
        "LEAST": layout and layout.codes.start,
        "IS_PAIRWISE": has_pairs and (layout == MXFP4 or matrix.planes.levels is None),
        "IS_FP4": layout == MXFP4,
    }
