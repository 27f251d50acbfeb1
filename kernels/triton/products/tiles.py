"""How a product is cut into tiles. Nothing is tuned at run time, so sums depend only on shapes."""

from typing import NamedTuple

import torch

from baton.kernels.matrices import FP8
from baton.kernels.triton.dots import count_processors, is_hopper
from baton.kernels.triton.operands import CODED_COLUMNS, NUM_COUNTERS, DeviceExperts, DeviceMatrix
from baton.kernels.triton.products.dequantize import coding_of

TILE_ROWS = 16, 32, 64, 128
_IMBALANCE = 1.5  # A tile has room for this many times the rows that an expert gets on average.


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    num_warps: int
    num_stages: int

    @property
    def can_split(self) -> bool:
        """A larger tile has no registers to spare for merging."""
        return self.rows * self.outputs <= 128 * 128


_CODED = (
    Tile(16, 64, 128, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(64, 128, 128, 8, 4),
    Tile(128, 128, 128, 8, 3),
)
_FLOAT = (
    Tile(16, 64, 128, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 128, 64, 8, 4),
)


def tile_rows_for(num_rows: float, inputs: torch.Tensor) -> int:
    most = 16 if inputs.dtype == torch.float32 else 128 if is_hopper(inputs.device) else 64
    return min(size for size in TILE_ROWS if size >= min(num_rows, most))


def tile_for(matrix: DeviceMatrix, inputs: torch.Tensor, num_rows: int) -> Tile:
    rows = tile_rows_for(num_rows, inputs)
    tile = (_CODED if matrix.layout else _FLOAT)[TILE_ROWS.index(rows)]
    if not is_hopper(inputs.device):
        depth = CODED_COLUMNS if matrix.layout else 64
        tile = Tile(rows, 64, depth, 4, 2 if torch.version.hip else 3)
    if matrix.planes.levels is not None and not coding_of(matrix, inputs.dtype)["IS_PAIRWISE"]:
        tile = tile._replace(num_stages=1)  # Prefetching levels overflows shared memory.
    return tile


def count_splits(tile: Tile, num_programs: int, num_steps: int, device: torch.device) -> int:
    if not tile.can_split or num_programs > NUM_COUNTERS:
        return 1
    return max(min(2 * count_processors(device) // num_programs, num_steps // 2, 8), 1)


def rounds_inputs(matrix: DeviceMatrix, dtype: torch.dtype, tile_rows: int) -> bool:
    """Whether the inputs become FP8 too. With few rows, that costs more than it saves."""
    return matrix.layout == FP8 and dtype != torch.float32 and tile_rows > 16


def expert_tile_rows(experts: DeviceExperts, x: torch.Tensor, num_chosen: int) -> int:
    return tile_rows_for(_IMBALANCE * len(x) * num_chosen / experts.num_experts, x)


def sizes_for_products() -> list[int]:
    """Numbers of rows that between them use every tile."""
    return list(TILE_ROWS)


def sizes_for_experts(num_experts: int, num_chosen: int) -> list[int]:
    return [1, *(int(rows * num_experts / num_chosen / _IMBALANCE) - 1 for rows in TILE_ROWS)]


def is_worth_grouping(num_rows: int, num_pairs: int, num_experts: int) -> bool:
    """Otherwise so few pairs share an expert that each may as well be a tile."""
    return num_rows > 1 and num_pairs > num_experts // 4
