"""Matmul with quantized weights, which are dequantized in registers a tile at a time."""

import torch
import triton
import triton.language as tl

from baton.kernels.triton.dots import dot
from baton.kernels.triton.operands import CodedMatrix


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    inputs, codes, scales, offsets, levels, bias, out, num_rows, height,
    WIDTH: tl.constexpr, NUM_GROUPS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    ROW_BYTES: tl.constexpr = NUM_GROUPS * GROUP * BITS // 8
    STEP_BYTES: tl.constexpr = DEPTH * BITS // 8
    STEP_GROUPS: tl.constexpr = DEPTH // GROUP
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_row, is_output = rows < num_rows, outputs < height
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for step in range((WIDTH + DEPTH - 1) // DEPTH):
        columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        x = tl.load(inputs + rows * WIDTH + columns, is_row & (columns < WIDTH), 0.0)
        at = step * STEP_BYTES + tl.arange(0, STEP_BYTES)[None, :]
        is_code = is_output[:, None] & (at < ROW_BYTES)
        code = tl.load(codes + outputs[:, None] * ROW_BYTES + at, is_code, 0).to(tl.int32)
        if BITS == 4:
            code = tl.interleave(code & 15, code >> 4)
        weights = code.to(tl.float32) if levels is None else tl.load(levels + code)

        groups = step * STEP_GROUPS + tl.arange(0, STEP_GROUPS)[None, :]
        group_at = outputs[:, None] * NUM_GROUPS + groups
        is_group = is_output[:, None] & (groups < NUM_GROUPS)
        grouped = tl.reshape(weights, [OUTPUTS, STEP_GROUPS, GROUP])
        grouped *= tl.load(scales + group_at, is_group, 0.0).to(tl.float32)[:, :, None]
        if offsets is not None:
            grouped += tl.load(offsets + group_at, is_group, 0.0).to(tl.float32)[:, :, None]
        sums = dot(x, tl.trans(tl.reshape(grouped, [OUTPUTS, DEPTH]).to(x.dtype)), sums)
    if bias is not None:
        sums += tl.load(bias + outputs, is_output, 0.0).to(tl.float32)[None, :]
    tl.store(out + rows * height + outputs[None, :], sums, is_row & is_output[None, :])


def multiply(inputs: torch.Tensor, matrix: CodedMatrix, bias: torch.Tensor | None) -> torch.Tensor:
    num_rows, (height, num_groups) = len(inputs), matrix.scales.shape
    out = inputs.new_empty(num_rows, height)
    # Small batches are memory-bound and need many programs. Large ones should reuse each tile.
    rows, outputs, depth = (16, 32, 256) if num_rows <= 32 else (128, 64, 64)
    stages = 2 if matrix.levels is None else 1  # Prefetching levels overflows shared memory.
    _multiply[triton.cdiv(num_rows, rows), triton.cdiv(height, outputs)](
        inputs, matrix.codes, matrix.scales, matrix.offsets, matrix.levels, bias, out,
        num_rows, height, matrix.width, num_groups, matrix.layout.group_size, matrix.layout.bits,
        rows, outputs, depth * 2 // inputs.element_size(), num_stages=stages,
    )  # fmt: skip
    return out
