"""A mixture of experts: routing, grouping by expert, two products and a weighted sum.

Every grid has room for any routing and nothing waits for the device, so a graph can capture it all.
"""

import torch
import triton
import triton.language as tl

from baton.kernels.ops import Activation
from baton.kernels.triton.dots import tile_size
from baton.kernels.triton.operands import DeviceExperts, ExpertGroups, ExpertStack
from baton.kernels.triton.products.matmul import multiply_grouped
from baton.kernels.triton.products.tiles import expert_tile_rows, is_worth_grouping
from baton.kernels.triton.rowwise import activate

_TILE_ELEMENTS = 512
_SCANNED_PAIRS = tl.constexpr(2048)


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    scores, stride, expert_scales, chosen, weights, num_rows,
    NUM_EXPERTS: tl.constexpr, COUNT: tl.constexpr, RENORMALIZES: tl.constexpr,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    is_real = (rows < num_rows) & (experts < NUM_EXPERTS)
    x = tl.load(scores + rows * stride + experts, is_real, 0.0).to(tl.float32)
    # NaN equals nothing, so it could not be picked. As infinity it still spoils the weights.
    x = tl.where(experts < NUM_EXPERTS, tl.where(x == x, x, float("inf")), -float("inf"))
    ranks = tl.full([ROWS, EXPERTS], COUNT, tl.int32)
    for rank in range(COUNT):
        free = tl.where(ranks == COUNT, x, -float("inf"))
        is_best = (ranks == COUNT) & (x == tl.max(free, 1)[:, None])
        best = tl.min(tl.where(is_best, experts, EXPERTS), 1)[:, None]
        ranks = tl.where(experts == best, rank, ranks)
    shares = tl.exp(x - tl.max(x, 1)[:, None])
    shares /= tl.sum(tl.where(ranks < COUNT, shares, 0.0) if RENORMALIZES else shares, 1)[:, None]
    if expert_scales is not None:
        shares *= tl.load(expert_scales + experts, experts < NUM_EXPERTS, 0.0)
    at, is_chosen = rows * COUNT + ranks, is_real & (ranks < COUNT)
    tl.store(chosen + at, experts.to(tl.float32), is_chosen)
    tl.store(weights + at, shares, is_chosen)


def route(
    scores: torch.Tensor, count: int, renormalizes: bool, expert_scales: torch.Tensor | None
) -> list[torch.Tensor]:
    """The outputs of `ops.Route`. Whatever bits a row holds, it gets `count` distinct experts."""
    num_rows, num_experts = scores.shape
    outs = [scores.new_empty(num_rows, count, dtype=torch.float32) for _ in range(2)]
    experts = tile_size(num_experts)
    rows = max(_TILE_ELEMENTS // experts, 1)
    _route[(triton.cdiv(num_rows, rows),)](
        scores, scores.stride(0), expert_scales, *outs, num_rows,
        num_experts, count, renormalizes, rows, experts,
    )  # fmt: skip
    return outs


@triton.jit(do_not_specialize=["num_pairs", "tile_rows"])
def _group_pairs(chosen, pairs, tiles, num_pairs, tile_rows):
    """A counting sort, in which each expert has a program that reads every pair."""
    expert, lanes = tl.program_id(0), tl.arange(0, _SCANNED_PAIRS)
    lower = tl.zeros([_SCANNED_PAIRS], tl.int32)
    for done in range(0, num_pairs, _SCANNED_PAIRS):
        found = tl.load(chosen + done + lanes, done + lanes < num_pairs, float("inf"))
        lower += (found < expert).to(tl.int32)
    start = tl.sum(lower, 0)
    end = start
    for done in range(0, num_pairs, _SCANNED_PAIRS):
        is_own = tl.load(chosen + done + lanes, done + lanes < num_pairs, -1.0) == expert
        tl.store(pairs + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, done + lanes, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    # With a spare tile for each expert, its place in the table follows from `start` alone.
    own = tiles + 3 * (start // tile_rows + expert)
    count = end // tile_rows - start // tile_rows + 1
    for done in range(0, count, 128):
        numbers = done + tl.arange(0, 128)
        tl.store(own + 3 * numbers, expert, numbers < count)
        tl.store(own + 3 * numbers + 1, start + numbers * tile_rows, numbers < count)
        tl.store(own + 3 * numbers + 2, end, numbers < count)


def group_pairs(chosen: torch.Tensor, num_experts: int, tile_rows: int) -> ExpertGroups:
    num_pairs = chosen.numel()
    if not is_worth_grouping(len(chosen), num_pairs, num_experts):
        return ExpertGroups(chosen, tile_rows)
    pairs = chosen.new_empty(num_pairs, dtype=torch.int32)
    tiles = pairs.new_empty(num_pairs // tile_rows + num_experts, 3)
    _group_pairs[(num_experts,)](chosen, pairs, tiles, num_pairs, tile_rows, num_warps=8)
    return ExpertGroups(chosen, tile_rows, pairs, tiles)


@triton.jit(do_not_specialize=["num_rows"])
def _mix(
    results, weights, out, num_rows,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_real = (rows < num_rows) & (columns < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for choice in tl.static_range(COUNT):
        pairs = rows * COUNT + choice
        result = tl.load(results + pairs * WIDTH + columns, is_real, 0.0).to(tl.float32)
        total += result * tl.load(weights + pairs, rows < num_rows, 0.0)
    tl.store(out + rows * WIDTH + columns, total, is_real)


def apply_experts(
    experts: DeviceExperts, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """`chosen` and `weights` are fp32 and contiguous, as `route` makes them."""
    (num_rows, count), num_experts = chosen.shape, experts.num_experts
    groups = group_pairs(chosen, num_experts, expert_tile_rows(experts, x, count))

    def multiply(
        inputs: torch.Tensor, stacks: list[ExpertStack], width: int, gate: Activation | None = None
    ) -> torch.Tensor:
        out = inputs.new_empty(num_rows * count, width)
        for stack in stacks:
            multiply_grouped(inputs, stack, groups, out, gate)
        return out

    if experts.gates:
        gate, up = (multiply(x, stacks, experts.size) for stacks in (experts.gates, experts.ups))
        inner = activate(experts.activation, gate, up, 1.0, x.dtype)
    else:
        inner = multiply(x, experts.ups, experts.size, experts.activation)
    results = multiply(inner, experts.downs, experts.width)
    out, columns = x.new_empty(num_rows, experts.width), min(tile_size(experts.width), 1024)
    rows = 1024 // columns
    grid = triton.cdiv(num_rows, rows), triton.cdiv(experts.width, columns)
    _mix[grid](results, weights, out, num_rows, experts.width, count, rows, columns)
    return out
