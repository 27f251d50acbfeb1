"""How a product is cut into tiles. Nothing is tuned at run time, so sums depend only on shapes."""

from typing import NamedTuple

import torch

from baton.kernels.matrices import FP8
from baton.kernels.triton.dots import count_processors, is_hopper
from baton.kernels.triton.operands import CODED_COLUMNS, NUM_COUNTERS, DeviceExperts, DeviceMatrix
from baton.kernels.triton.products.dequantize import coding_of

_TILE_ROWS = 16, 32, 64, 128
_MOST_FUSED_ROWS = 512
_IMBALANCE = 1.5  # A tile has room for this many times the rows that an expert gets on average.
_MOST_SPARSITY = 64  # With more experts for each that is chosen, trying every tile takes too long.


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    num_warps: int
    num_stages: int
    can_split: bool = True


# For Hopper, by rows: the outputs, the depth, the warps and the stages.
_CODED = {16: (64, 128, 4, 4), 32: (64, 128, 4, 4), 64: (64, 128, 4, 4), 128: (128, 128, 8, 3)}
_FP8 = {16: (64, 128, 4, 5), 32: (64, 128, 4, 5), 64: (64, 128, 4, 4), 128: (64, 128, 4, 4)}
_FLOAT = {16: (64, 128, 4, 4), 32: (64, 128, 4, 4), 64: (128, 64, 4, 4), 128: (256, 64, 8, 4)}


def tile_rows_for(num_rows: float, inputs: torch.Tensor) -> int:
    most = 16 if inputs.dtype == torch.float32 else 128 if is_hopper(inputs.device) else 64
    return min(size for size in _TILE_ROWS if size >= min(num_rows, most))


def tile_for(matrix: DeviceMatrix, inputs: torch.Tensor, num_rows: int) -> Tile:
    rows, layout = tile_rows_for(num_rows, inputs), matrix.layout
    if is_hopper(inputs.device):
        tile = Tile(rows, *(_FP8 if layout == FP8 else _CODED if layout else _FLOAT)[rows])
    else:  # This fits 99 KiB of shared memory, or AMD's 64.
        tile = Tile(rows, 64, CODED_COLUMNS if layout else 64, 4, 2 if torch.version.hip else 3)
    # Prefetching levels overflows shared memory.
    return tile._replace(num_stages=1) if _looks_up_levels(matrix, inputs.dtype) else tile


def _looks_up_levels(matrix: DeviceMatrix, dtype: torch.dtype) -> bool:
    return matrix.planes.levels is not None and not coding_of(matrix, dtype)["IS_PAIRWISE"]


def count_splits(tile: Tile, num_programs: int, num_steps: int, device: torch.device) -> int:
    """Into how many parts to cut the columns, so that a narrow product fills the card."""
    if not tile.can_split or num_programs > NUM_COUNTERS:
        return 1
    room = count_processors(device) * {16: 4, 32: 3, 64: 2, 128: 1}[tile.rows]
    return max(min(room // num_programs, num_steps // 4, 8), 1)


def is_worth_expanding(matrix: DeviceMatrix, inputs: torch.Tensor) -> bool:
    """Whether to dequantize the matrix once, for the library's product, and not in every tile."""
    is_fast = is_hopper(inputs.device) and not _looks_up_levels(matrix, inputs.dtype)
    return matrix.layout != FP8 and len(inputs) > (_MOST_FUSED_ROWS if is_fast else 128)


def rounds_inputs(matrix: DeviceMatrix, dtype: torch.dtype, tile_rows: int) -> bool:
    """Whether the inputs become FP8 too. With few rows, that costs more than it saves."""
    return matrix.layout == FP8 and dtype != torch.float32 and tile_rows > 16


def expert_tile_rows(experts: DeviceExperts, x: torch.Tensor, num_chosen: int) -> int:
    return tile_rows_for(len(x) / _step_rows_per_tile_row(experts.num_experts, num_chosen), x)


def _step_rows_per_tile_row(num_experts: int, num_chosen: int) -> float:
    return min(num_experts / num_chosen, _MOST_SPARSITY) / _IMBALANCE


def is_worth_grouping(num_rows: int, num_pairs: int, num_experts: int) -> bool:
    """Otherwise so few pairs share an expert that each may as well be a tile."""
    return num_rows > 1 and num_pairs > num_experts // 4


def sizes_for_products() -> list[int]:
    """Numbers of rows that between them reach every variant of the kernels."""
    return [*_TILE_ROWS, _MOST_FUSED_ROWS + 1]


def sizes_for_experts(num_experts: int, num_chosen: int) -> list[int]:
    ratio = _step_rows_per_tile_row(num_experts, num_chosen)
    return [1, *(int(rows * ratio) - 1 for rows in _TILE_ROWS)]
