"""GGUF's rare types. The `gguf` package decodes them to floats, in which the codes are found again.

In each of these types, a weight is its group's unit times one of a few integers, with a sign.
"""

from dataclasses import dataclass

import numpy as np

from baton.engine.formats.tensor_index import StoredTensor
from baton.kernels.dtypes import Floats, Tensor
from baton.kernels.matrices import (
    FP4_SIZES,
    INT4_FINE,
    INT6,
    Matrix,
    QuantizedRows,
    QuantLayout,
    int4_levels,
)

_PIECE_WEIGHTS = 1 << 17  # A piece's temporary arrays stay in the processor's cache.


@dataclass(frozen=True, slots=True)
class _RareType:
    sizes: tuple[int, ...]  # The integers, in rising order.
    layout: QuantLayout
    step: int = 1  # In a layout with offsets, the integers are odd multiples of half of this.

    def encode(self, integers: Tensor, units: Floats) -> QuantizedRows:
        if self.layout.has_offsets:
            scales = self.step * units
            return QuantizedRows(self.layout, integers // self.step + 5, scales, -4.5 * scales)
        if not self.layout.levels:
            return QuantizedRows(self.layout, integers, units)
        codes = np.zeros(256, np.int8)
        codes[np.rint(127 * np.array(self.layout.levels)).astype(int)] = range(16)
        return QuantizedRows(self.layout, codes.take(integers.view(np.uint8)), 127 * units)


def _as_levels(*sizes: int) -> _RareType:
    levels = [sign * size / 127 for size in sizes for sign in (1, -1)]
    return _RareType(sizes, int4_levels(tuple(levels + [0] * (16 - len(levels)))))


RARE_TYPES = {
    "TQ1_0": _as_levels(0, 1),
    "TQ2_0": _as_levels(0, 1),
    "IQ1_S": _as_levels(1, 7, 9),
    "IQ2_XXS": _as_levels(8, 25, 43),
    "IQ3_XXS": _as_levels(4, 12, 20, 28, 36, 44, 52, 62),
    "IQ3_S": _as_levels(1, 3, 5, 7, 9, 11, 13, 15),
    # These have groups of 16, for which no layout has levels.
    "NVFP4": _RareType(FP4_SIZES, INT6),
    "IQ1_M": _RareType((1, 7, 9), INT4_FINE, step=2),
    # Only these two are inexact. Their integers become 8.5, 25.5 and 42.5, an error of about 2%.
    "IQ2_XS": _RareType((8, 25, 43), INT4_FINE, step=17),
    "IQ2_S": _RareType((8, 25, 43), INT4_FINE, step=17),
}


def rare_matrix(tensor: StoredTensor) -> Matrix:
    import gguf  # Only GGUF models pay the 50 ms of this import.

    kind, (height, width) = RARE_TYPES[tensor.dtype], tensor.shape

    def decode(data: Tensor) -> QuantizedRows:
        with np.errstate(invalid="ignore"):  # `ScaleCheck` reports a scale that is not finite.
            weights = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.dtype])
            groups = weights.reshape(-1, kind.layout.group_size)
            units = _units(groups, kind.sizes)
            integers = np.rint(groups / np.maximum(units, 1e-37)[:, None]).astype(np.int8)
        return kind.encode(integers.reshape(-1, width), units.reshape(len(data), -1))

    def read(rows: slice) -> QuantizedRows:
        data, step = tensor.rows(rows), max(_PIECE_WEIGHTS // width, 1)
        pieces = [decode(data[at : at + step]) for at in range(0, len(data), step)]
        return QuantizedRows.joined(pieces)

    return Matrix((height, width), kind.layout, read)


def _units(groups: Floats, sizes: tuple[int, ...]) -> Floats:
    """A group's largest weight stands for one of `sizes`, so try each until all weights fit.

    A group that nothing fits, as only a damaged one can be, gets NaN.
    """
    columns = np.abs(groups.T, order="C")  # NumPy is slow along a short last axis.
    largest = columns.max(axis=0)
    units, left = np.where(largest == 0, largest, np.nan), np.flatnonzero(largest)
    for size in filter(None, reversed(sizes)):
        unit = largest[left] / size
        ratios = columns.take(left, axis=1) / unit
        rounded = np.rint(ratios)
        integers, is_size = rounded.astype(np.int8), np.zeros(ratios.shape, bool)
        for each in sizes:
            is_size |= integers == each
        fits = (is_size & (np.abs(ratios - rounded) < 1e-3)).all(axis=0)
        units[left[fits]], left = unit[fits], left[~fits]
    return units
