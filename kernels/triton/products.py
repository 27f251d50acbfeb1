"""Matmul with quantized weights, which are dequantized in registers, and with experts' weights."""

from typing import Any

import torch
import triton
import triton.language as tl

from baton.kernels.triton.dots import dot, tile_size
from baton.kernels.triton.operands import CODED_COLUMNS, DeviceMatrix, ExpertGroups, ExpertStack


@triton.jit
def _load_fields(
    plane, outputs, is_output, step, COLUMNS: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr
):
    """A tile of numbers of `BITS` bits each, from a plane of `COLUMNS` columns."""
    ROW_BYTES: tl.constexpr = COLUMNS * BITS // 8
    STEP_BYTES: tl.constexpr = DEPTH * BITS // 8
    at = step * STEP_BYTES + tl.arange(0, STEP_BYTES)[None, :]
    fields = tl.load(plane + outputs * ROW_BYTES + at, is_output & (at < ROW_BYTES), 0).to(tl.int32)
    if BITS == 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    elif BITS < 4:
        shifts = tl.arange(0, 8 // BITS)[None, None, :] * BITS
        fields = (fields[:, :, None] >> shifts) & ((1 << BITS) - 1)
        fields = tl.reshape(fields, [outputs.shape[0], DEPTH])
    return fields


@triton.jit
def _dequantize(
    codes, high_bits, scales, offsets, levels, outputs, is_output, step,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, LEAST: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    if BITS == 8:
        code = _load_fields(codes, outputs, is_output, step, COLUMNS, 8, DEPTH)
    else:
        code = _load_fields(codes, outputs, is_output, step, COLUMNS, 4, DEPTH) + LEAST
    if high_bits is not None:
        high = _load_fields(high_bits, outputs, is_output, step, COLUMNS, BITS - 4, DEPTH)
        code += high << 4
    weights = code.to(tl.float32) if levels is None else tl.load(levels + code)

    STEP_GROUPS: tl.constexpr = DEPTH // GROUP
    groups = step * STEP_GROUPS + tl.arange(0, STEP_GROUPS)[None, :]
    at, is_group = outputs * (COLUMNS // GROUP) + groups, is_output & (groups < COLUMNS // GROUP)
    grouped = tl.reshape(weights, [outputs.shape[0], STEP_GROUPS, GROUP])
    grouped *= tl.load(scales + at, is_group, 0.0).to(tl.float32)[:, :, None]
    if offsets is not None:
        grouped += tl.load(offsets + at, is_group, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(grouped, [outputs.shape[0], DEPTH])


@triton.jit
def _multiply_tile(
    rows, is_row, codes, high_bits, scales, offsets, levels, bias, order, outputs, is_output,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr,
    LEAST: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`rows` is a column of pointers to inputs, and `outputs` numbers rows of the matrix."""
    sums = tl.zeros([rows.shape[0], outputs.shape[0]], tl.float32)
    for step in range((WIDTH + DEPTH - 1) // DEPTH):
        columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        is_column = columns < WIDTH
        sources = columns if order is None else tl.load(order + columns, is_column, 0)
        x = tl.load(rows + sources, is_row & is_column, 0.0)
        if scales is None:
            at = outputs[:, None] * WIDTH + columns
            weights = tl.load(codes + at, is_output[:, None] & is_column, 0.0)
        else:
            weights = _dequantize(
                codes, high_bits, scales, offsets, levels, outputs[:, None], is_output[:, None],
                step, COLUMNS, GROUP, BITS, LEAST, DEPTH,
            ).to(x.dtype)  # fmt: skip
        sums = dot(x, tl.trans(weights), sums)
    if bias is not None:
        sums += tl.load(bias + outputs, is_output, 0.0).to(tl.float32)[None, :]
    return sums


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    inputs, stride, codes, high_bits, scales, offsets, levels, bias, out, num_rows, height,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr,
    LEAST: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_row, is_output = rows < num_rows, outputs < height
    sums = _multiply_tile(
        inputs + rows * stride, is_row, codes, high_bits, scales, offsets, levels, bias, None,
        outputs, is_output, WIDTH, COLUMNS, GROUP, BITS, LEAST, DEPTH,
    )  # fmt: skip
    tl.store(out + rows * height + outputs[None, :], sums, is_row & is_output[None, :])


@triton.jit
def _multiply_grouped(
    inputs, stride, codes, high_bits, scales, offsets, levels, bias, orders,
    slots, pairs, starts, out, height,
    NUM_EXPERTS: tl.constexpr, EXPERTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr,
    LEAST: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Each expert's pairs are cut into tiles. A program finds the expert that owns its tile.
    tile, experts = tl.program_id(0), tl.arange(0, EXPERTS)
    is_expert = experts < NUM_EXPERTS
    counts = tl.load(starts + experts + 1, is_expert, 0) - tl.load(starts + experts, is_expert, 0)
    num_tiles = (counts + ROWS - 1) // ROWS
    is_before = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    slot = tl.load(slots + expert, expert < NUM_EXPERTS, -1).to(tl.int64)
    if slot >= 0:
        own_tile = tile - tl.sum(tl.where(is_before, num_tiles, 0), 0)
        places = tl.load(starts + expert) + own_tile * ROWS + tl.arange(0, ROWS)[:, None]
        is_row = places < tl.load(starts + expert + 1)
        rows = tl.load(pairs + places, is_row, 0)
        outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        is_output = outputs < height
        sums = _multiply_tile(
            inputs + rows // PAIRS_PER_INPUT * stride, is_row,
            codes, high_bits, scales, offsets, levels, bias,
            None if orders is None else orders + slot * WIDTH, slot * height + outputs, is_output,
            WIDTH, COLUMNS, GROUP, BITS, LEAST, DEPTH,
        )  # fmt: skip
        tl.store(out + rows * height + outputs[None, :], sums, is_row & is_output[None, :])


def multiply(inputs: torch.Tensor, matrix: DeviceMatrix, bias: torch.Tensor | None) -> torch.Tensor:
    num_rows, height = len(inputs), matrix.height
    out = inputs.new_empty(num_rows, height)
    options = _options(inputs, matrix, 16 if num_rows <= 32 else 128)
    grid = triton.cdiv(num_rows, options["ROWS"]), triton.cdiv(height, options["OUTPUTS"])
    _multiply[grid](
        inputs, inputs.stride(0), *matrix.planes, bias, out, num_rows, height, **options
    )
    return out


def multiply_grouped(
    inputs: torch.Tensor, stack: ExpertStack, groups: ExpertGroups, out: torch.Tensor
) -> None:
    """Fill the row of `out` of each pair whose expert is in the stack.

    `inputs` has a row for each token, or one for each pair. The grid has room for any routing, so a
    CUDA graph can capture it. A program with no tile reads no weights.
    """
    (num_pairs, height), num_experts = out.shape, len(stack.slots)
    options = _options(inputs, stack.matrix, 16 if num_pairs <= 16 * num_experts else 64)
    most_tiles = min(num_pairs, num_pairs // options["ROWS"] + num_experts)
    _multiply_grouped[most_tiles, triton.cdiv(height, options["OUTPUTS"])](
        inputs, inputs.stride(0), *stack.matrix.planes, stack.bias, stack.orders, stack.slots,
        groups.pairs, groups.starts, out, height,
        num_experts, tile_size(num_experts), num_pairs // len(inputs), **options,
    )  # fmt: skip


def _options(inputs: torch.Tensor, matrix: DeviceMatrix, tile_rows: int) -> dict[str, Any]:
    layout, width = matrix.layout, matrix.width
    # Small batches are memory-bound and need many programs. Large ones should reuse each tile.
    outputs, depth = (32, 256) if tile_rows == 16 else (64, 64)
    return {
        "WIDTH": width,
        "COLUMNS": width + -width % CODED_COLUMNS,
        "GROUP": layout and layout.group_size,
        "BITS": layout and layout.bits,
        "LEAST": layout and layout.codes.start,
        "ROWS": tile_rows,
        "OUTPUTS": outputs,
        "DEPTH": depth * 2 // inputs.element_size(),
        # Prefetching levels overflows shared memory.
        "num_stages": 2 if matrix.planes.levels is None else 1,
    }
