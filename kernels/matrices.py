"""A matrix of weights that is read a slab of rows at a time, as floats or as codes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from baton.kernels.spec import DTYPES, Floats, Indices, Quantization, Tensor

_SLAB_WEIGHTS = 1 << 21


@dataclass(frozen=True, slots=True)
class QuantLayout:
    """A weight is `scale * code + offset`, with a scale and an offset for each group of a row.

    Codes of 8 bits are signed, and those of 4 are not. Every file format maps onto one of these.
    """

    bits: int
    group_size: int
    has_offsets: bool
    levels: tuple[float, ...] = ()  # If given, a code stands for one of these 16, within ±1.

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 * (1 + self.has_offsets) / self.group_size


INT8 = QuantLayout(8, 32, has_offsets=False)
INT8_FINE = QuantLayout(8, 16, has_offsets=False)
INT8_OFFSET = QuantLayout(8, 32, has_offsets=True)
INT4 = QuantLayout(4, 32, has_offsets=True)
INT4_FINE = QuantLayout(4, 16, has_offsets=True)


def int4_levels(levels: tuple[float, ...]) -> QuantLayout:
    return QuantLayout(4, 32, has_offsets=False, levels=levels)


@dataclass(frozen=True, slots=True)
class QuantizedRows:
    """Rows of a quantized matrix."""

    coding: QuantLayout
    codes: NDArray[np.int8]  # [row, column]
    scales: Floats  # [row, group]
    offsets: Floats | None = None

    def __getitem__(self, rows: slice | Indices) -> "QuantizedRows":
        offsets = None if self.offsets is None else self.offsets[rows]
        return QuantizedRows(self.coding, self.codes[rows], self.scales[rows], offsets)

    def columns(self, wanted: range) -> "QuantizedRows":
        """They begin with a group."""
        size = self.coding.group_size
        groups = np.s_[:, wanted.start // size : -(-wanted.stop // size)]
        codes = self.codes[:, wanted.start : wanted.stop]
        offsets = None if self.offsets is None else self.offsets[groups]
        return QuantizedRows(self.coding, codes, self.scales[groups], offsets)

    def floats(self) -> Floats:
        def spread(factors: Floats) -> Floats:
            return factors.repeat(self.coding.group_size, axis=1)[:, : self.codes.shape[1]]

        levels = np.array(self.coding.levels, np.float32)
        weights: Floats = spread(self.scales) * (levels[self.codes] if len(levels) else self.codes)
        return weights if self.offsets is None else weights + spread(self.offsets)


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Holds no weights, so that a model never sits in memory twice."""

    shape: tuple[int, int]  # Outputs and inputs.
    form: str | QuantLayout  # Of what `read` gives: one of DTYPES, or a coding.
    read: Callable[[slice], Tensor | QuantizedRows]
    order: Indices | None = None  # The input that each column takes, if not its own.

    @staticmethod
    def of(rows: Tensor | QuantizedRows) -> "Matrix":
        if isinstance(rows, QuantizedRows):
            height, width = rows.codes.shape
            return Matrix((height, width), rows.coding, rows.__getitem__)
        return Matrix((len(rows), rows.shape[1]), rows.dtype.name, rows.__getitem__)

    def slabs(self) -> Iterator[slice]:
        height, step = self.shape[0], max(_SLAB_WEIGHTS // self.shape[1], 1)
        return (slice(start, min(start + step, height)) for start in range(0, height, step))

    def floats(self, rows: slice) -> Floats:
        """With the columns in the inputs' order."""
        slab = self.read(rows)
        values = (
            slab.floats()
            if isinstance(slab, QuantizedRows)
            else slab.astype(np.float32, copy=False)
        )
        return values if self.order is None else values[:, np.argsort(self.order)]

    def as_floats(self, dtype: str) -> "Matrix":
        return Matrix(
            self.shape, dtype, lambda rows: self.floats(rows).astype(DTYPES[dtype], copy=False)
        )

    def columns(self, wanted: range) -> "Matrix":
        """Some of the columns of a matrix that has no `order`. Codes part only between groups."""
        if isinstance(self.form, QuantLayout) and wanted.start % self.form.group_size:
            return self.as_floats("float16").columns(wanted)

        def read(rows: slice) -> Tensor | QuantizedRows:
            slab = self.read(rows)
            return (
                slab.columns(wanted)
                if isinstance(slab, QuantizedRows)
                else slab[:, wanted.start : wanted.stop]
            )

        return Matrix((self.shape[0], len(wanted)), self.form, read)

    def take(self, rows: NDArray[np.integer]) -> "Matrix":
        """Some of its rows. A slab of them should lie close together."""

        def read(wanted: slice) -> Tensor | QuantizedRows:
            chosen = rows[wanted].astype(np.int32)
            first = int(chosen.min())
            return self.read(slice(first, int(chosen.max()) + 1))[chosen - first]

        return replace(self, shape=(len(rows), self.shape[1]), read=read)

    def held_as(self, quantization: Quantization | None) -> str | QuantLayout:
        """Weights that are quantized already stay as they are."""
        return INT8 if quantization and isinstance(self.form, str) else self.form

    def num_bytes(self, quantization: Quantization | None) -> int:
        form = self.held_as(quantization)
        size = DTYPES[form].itemsize if isinstance(form, str) else form.bytes_per_weight
        return round(self.shape[0] * self.shape[1] * size)
