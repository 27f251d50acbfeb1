"""One kernel for the products with quantized weights, and for those with experts' weights.

The weights are the left operand. Hopper's matrix instructions can take that one from registers,
and they need 64 rows of it but only 16 of the inputs.
"""

import torch
import triton
import triton.language as tl

from baton.kernels.ops import IDENTITY, Activation
from baton.kernels.triton.dots import dot
from baton.kernels.triton.operands import DeviceMatrix, ExpertGroups, ExpertStack
from baton.kernels.triton.products.dequantize import coding_of, expand, load_weights
from baton.kernels.triton.products.fp8 import round_to_fp8
from baton.kernels.triton.products.tiles import (
    Tile,
    count_splits,
    is_worth_expanding,
    rounds_inputs,
    tile_for,
)
from baton.kernels.triton.rowwise import activated, gated

_BAND = tl.constexpr(8)  # This many tiles of rows run together, and share weights in the cache.
_MOST_EXPANDED_WEIGHTS = 1 << 27


@triton.jit
def _sum_steps(
    sources, is_row, order, codes, high_bits, scales, offsets, levels, outputs, first, last,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr,
    LEAST: tl.constexpr, IS_PAIRWISE: tl.constexpr, IS_FP4: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """[output, row]. `sources` points to rows of inputs, and `outputs` numbers rows of weights."""
    sums = tl.zeros([outputs.shape[0], sources.shape[0]], tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):  # This prefetches FP8's scales too.
        columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        is_column = columns < WIDTH if WIDTH % DEPTH else tl.full([1, DEPTH], True, tl.int1)
        places = columns if order is None else tl.load(order + columns, is_column, 0)
        x = tl.trans(tl.load(sources[:, None] + places, is_row[:, None] & is_column, 0.0))
        if scales is None:
            sums = dot(tl.load(codes + outputs[:, None] * WIDTH + columns, is_column, 0.0), x, sums)
        elif codes.dtype.element_ty == tl.float8e4nv:
            weights = tl.load(codes + outputs[:, None] * COLUMNS + columns)
            if x.dtype != tl.float8e4nv:  # The direct conversion to bfloat16 is much slower.
                weights = weights.to(tl.float16).to(tl.float32).to(x.dtype)
            factors = tl.load(scales + outputs * (COLUMNS // DEPTH) + step)
            sums += dot(weights, x, tl.zeros_like(sums)) * factors[:, None]
        else:
            weights = load_weights(
                codes, high_bits, scales, offsets, levels, outputs[:, None], step,
                COLUMNS, GROUP, BITS, LEAST, IS_PAIRWISE, IS_FP4, DEPTH,
            )  # fmt: skip
            sums = dot(weights.to(x.dtype), x, sums)
    return sums


@triton.jit
def _merge_splits(sums, is_row, partials, counters):
    """The last split to finish adds up all of them, in an order that does not depend on which.

    Returns the total, and whether this program has it.
    """
    SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
    number, num_splits = tl.program_id(0), tl.num_programs(1)
    inside = tl.arange(0, sums.shape[0])[:, None] + tl.arange(0, sums.shape[1]) * sums.shape[0]
    at, is_row = partials + number * num_splits * SIZE + inside, is_row[None, :]
    tl.store(at + tl.program_id(1) * SIZE, sums, is_row)
    tl.debug_barrier()  # One thread counts, once all have stored.
    is_last = tl.atomic_add(counters + number, 1) == num_splits - 1
    if is_last:
        tl.store(counters + number, 0)
        sums = tl.zeros_like(sums)
        for split in tl.range(0, num_splits, 2, num_stages=1):
            has_next = is_row & (split + 1 < num_splits)
            one = tl.load(at + split * SIZE, is_row, 0.0, cache_modifier=".cg")
            sums += one + tl.load(at + (split + 1) * SIZE, has_next, 0.0, cache_modifier=".cg")
    return sums, is_last


@triton.jit(do_not_specialize=["num_rows", "num_tiles", "split_steps"])
def _multiply(
    inputs, stride, input_scales, codes, high_bits, scales, offsets, levels, bias, out,
    partials, counters, orders, slots, chosen, tiles, pairs,
    num_rows, num_tiles, split_steps, height, limit, slope,
    GATE: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, BITS: tl.constexpr, LEAST: tl.constexpr, IS_PAIRWISE: tl.constexpr,
    IS_FP4: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """`height` is the width of `out`. With a `GATE`, as many rows of gates precede the matrix."""
    PARTS: tl.constexpr = 1 if GATE is None else 2
    band_size = _BAND * tl.cdiv(height * PARTS, OUTPUTS)
    band, inside = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    band_tiles = tl.minimum(num_tiles - band, _BAND)
    tile, top = band + inside % band_tiles, inside // band_tiles * (OUTPUTS // PARTS)

    lanes = tl.arange(0, OUTPUTS)
    if GATE is None:
        outputs = tl.minimum(top + lanes, height - 1).to(tl.int64)
    else:  # A thread holds sums that are 8 rows apart, so it gets both factors of a result.
        outputs = tl.minimum(top + lanes // 16 * 8 + lanes % 8, height - 1).to(tl.int64)
        outputs += lanes // 8 % 2 * height

    if slots is None:
        rows = tile * ROWS + tl.arange(0, ROWS)
        is_row = rows < num_rows
    else:
        if tiles is None:
            expert = tl.load(chosen + tile).to(tl.int32)
            rows, is_row = tl.full([ROWS], 0, tl.int32) + tile, tl.arange(0, ROWS) == 0
        else:
            expert = tl.load(tiles + 3 * tile)
            start, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
            if start >= end:
                return
            is_row = start + tl.arange(0, ROWS) < end
            rows = tl.load(pairs + start + tl.arange(0, ROWS), is_row, 0)
        slot = tl.load(slots + expert).to(tl.int64)
        if slot < 0:
            return
        outputs += slot * height * PARTS
        if orders is not None:
            orders += slot * WIDTH

    rows = rows.to(tl.int64)
    first = tl.program_id(1) * split_steps
    sums = _sum_steps(
        inputs + rows // PAIRS_PER_INPUT * stride, is_row, orders,
        codes, high_bits, scales, offsets, levels, outputs,
        first, tl.minimum(first + split_steps, (WIDTH + DEPTH - 1) // DEPTH),
        WIDTH, COLUMNS, GROUP, BITS, LEAST, IS_PAIRWISE, IS_FP4, DEPTH, STAGES,
    )  # fmt: skip
    if partials is not None:  # noqa: SIM102 (This test is the compiler's, and the next the card's.)
        if tl.num_programs(1) > 1:
            sums, is_last = _merge_splits(sums, is_row, partials, counters)
            is_row &= is_last
    if input_scales is not None:
        sums *= tl.load(input_scales + rows // PAIRS_PER_INPUT, is_row, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)[:, None]
    if GATE is not None:
        gate, up = tl.split(tl.permute(tl.reshape(sums, [OUTPUTS // 16, 2, 8, ROWS]), [0, 2, 3, 1]))
        sums = gated(activated(gate, limit, slope, GATE), up, limit, GATE)
        sums = tl.reshape(sums, [OUTPUTS // 2, ROWS])
    columns = top + tl.arange(0, OUTPUTS // PARTS)[:, None]
    tl.store(out + rows[None, :] * height + columns, sums, is_row[None, :] & (columns < height))


def multiply(inputs: torch.Tensor, matrix: DeviceMatrix, bias: torch.Tensor | None) -> torch.Tensor:
    out = inputs.new_empty(len(inputs), matrix.height)
    if is_worth_expanding(matrix, inputs):
        _multiply_expanded(inputs, matrix, bias, out)
    else:
        tile = tile_for(matrix, inputs, len(inputs))
        _launch(inputs, matrix, bias, out, tile, triton.cdiv(len(inputs), tile.rows))
    return out


def _multiply_expanded(
    inputs: torch.Tensor, matrix: DeviceMatrix, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    step = max(_MOST_EXPANDED_WEIGHTS // matrix.width // 64, 1) * 64
    room = inputs.new_empty(min(step, matrix.height), matrix.width)
    for top in range(0, matrix.height, step):
        expand(matrix, top, weights := room[: matrix.height - top])
        if bias is None:
            torch.mm(inputs, weights.T, out=out[:, top : top + step])
        else:
            torch.addmm(bias[top : top + step], inputs, weights.T, out=out[:, top : top + step])


def multiply_grouped(
    inputs: torch.Tensor,
    stack: ExpertStack,
    groups: ExpertGroups,
    out: torch.Tensor,
    gate: Activation | None = None,
) -> None:
    """Fill the row of `out` of each pair whose expert is in the stack.

    `inputs` has a row for each token, or one for each pair. With a `gate`, an expert's matrix is
    its gate's and then its up's.
    """
    tile = tile_for(stack.matrix, inputs, groups.tile_rows)
    tile = tile._replace(can_split=groups.tiles is None)  # Groups fill the card by themselves.
    num_tiles = len(out) if groups.tiles is None else len(groups.tiles)
    routing = stack.orders, stack.slots, groups.chosen, groups.tiles, groups.pairs
    _launch(inputs, stack.matrix, stack.bias, out, tile, num_tiles, routing, gate)


def _launch(
    inputs: torch.Tensor,
    matrix: DeviceMatrix,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    tile: Tile,
    num_tiles: int,
    routing: tuple[torch.Tensor | None, ...] = (None,) * 5,
    gate: Activation | None = None,
) -> None:
    input_scales, partials, (num_rows, height) = None, None, out.shape
    if rounds_inputs(matrix, inputs.dtype, tile.rows):
        inputs, input_scales = round_to_fp8(inputs)
    num_programs = num_tiles * triton.cdiv(height * (2 if gate else 1), tile.outputs)
    num_steps = triton.cdiv(matrix.width, tile.depth)
    split_steps = triton.cdiv(num_steps, count_splits(tile, num_programs, num_steps, out.device))
    num_splits = triton.cdiv(num_steps, split_steps)
    if tile.can_split:
        size = num_programs * num_splits * tile.rows * tile.outputs if num_splits > 1 else 1
        partials = out.new_empty(size, dtype=torch.float32)
    _multiply[num_programs, num_splits](
        inputs, inputs.stride(0), input_scales, *matrix.planes, bias, out,
        partials, matrix.counters, *routing, num_rows, num_tiles, split_steps, height,
        float((gate or IDENTITY).limit), float((gate or IDENTITY).slope),
        gate and gate.kind, num_rows // len(inputs), matrix.width, **coding_of(matrix, out.dtype),
        ROWS=tile.rows, OUTPUTS=tile.outputs, DEPTH=tile.depth, STAGES=tile.num_stages,
        num_warps=tile.num_warps,
    )  # fmt: skip
