"""Rounds the inputs of a product to FP8, with a scale for each row."""

import torch
import triton
import triton.language as tl

from baton.kernels.triton.dots import IS_INTERPRETED, tile_size
from baton.kernels.triton.operands import FP8_MAX

_MAX = tl.constexpr(FP8_MAX)
_ROUNDS_FIRST = tl.constexpr(IS_INTERPRETED)
_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["num_rows"])
def _round_to_fp8(
    inputs, stride, codes, scales, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_real = (rows < num_rows) & (columns < WIDTH)
    x = tl.load(inputs + rows * stride + columns, is_real, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(x), 1)[:, None], 1e-30)
    x *= _MAX / largest
    if _ROUNDS_FIRST:  # The interpreter's conversion loses a carry into the exponent.
        powers = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(powers, 2.0**-6) * (1.5 * 2**20)  # Its last bit is worth that of a code.
        x = x + large - large
    tl.store(codes + rows * WIDTH + columns, x.to(tl.float8e4nv), is_real)
    tl.store(scales + rows, largest / _MAX, rows < num_rows)


def round_to_fp8(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a column of fp32 scales."""
    num_rows, width = inputs.shape
    codes = inputs.new_empty(num_rows, width, dtype=torch.float8_e4m3fn)
    scales = inputs.new_empty(num_rows, 1, dtype=torch.float32)
    columns = tile_size(width)
    rows = max(_TILE_ELEMENTS // columns, 1)
    _round_to_fp8[(triton.cdiv(num_rows, rows),)](
        inputs, inputs.stride(0), codes, scales, num_rows, width, rows, columns,
        num_warps=8 if columns > 4096 else 4,
    )  # fmt: skip
    return codes, scales
