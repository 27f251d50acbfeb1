"""Weight matrices that are read lazily, a slab of rows at a time, as floats or quantized."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from ml_dtypes import float8_e4m3fn
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from baton.kernels.dtypes import DTYPES, Floats, Indices, Quantization, Tensor

_SLAB_WEIGHTS = 1 << 21
_LARGEST_GAP = 4  # Rows this close together are read at once.


@dataclass(frozen=True, slots=True)
class QuantLayout:
    """A weight is `scale * code + offset`, with a scale and an offset for each group of a row.

    Every file format maps onto a layout below.
    """

    bits: int
    group_size: int
    has_offsets: bool
    levels: tuple[float, ...] = ()  # If set, a code indexes these 16 values in [-1, 1].
    is_float: bool = False  # If set, a code is the bits of an E4M3 float, and a scale is float32.

    @property
    def codes(self) -> range:
        """Codes are signed if they have 8 bits, or if there is no offset to centre them."""
        is_signed = self.bits == 8 or not (self.has_offsets or self.levels)
        first = -(2 ** (self.bits - 1)) * is_signed
        return range(first, first + 2**self.bits)

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + (4 if self.is_float else 2 + 2 * self.has_offsets) / self.group_size

    def __str__(self) -> str:
        return "fp8" if self.is_float else f"{self.bits}-bit"


INT8 = QuantLayout(8, 32, has_offsets=False)  # 8.5 bits a weight: Q8_0, --quantization int8
INT8_OFFSET = QuantLayout(8, 32, has_offsets=True)  # 9 bits: 8-bit GPTQ
INT6 = QuantLayout(6, 16, has_offsets=False)  # 7 bits: Q6_K
INT5 = QuantLayout(5, 32, has_offsets=False)  # 5.5 bits: Q5_0
INT5_OFFSET = QuantLayout(5, 32, has_offsets=True)  # 6 bits: Q5_1, Q5_K
INT4 = QuantLayout(4, 32, has_offsets=True)  # 5 bits: Q4_0, Q4_1, Q4_K, AWQ, 2- and 4-bit GPTQ
INT4_FINE = QuantLayout(4, 16, has_offsets=True)  # 6 bits: Q2_K, Q3_K
# In the order of `DType` in abi.h.
LINEAR_LAYOUTS = INT8, INT8_OFFSET, INT6, INT5, INT5_OFFSET, INT4, INT4_FINE
# 8.25 bits. Only a GPU that multiplies FP8 gets this layout.
FP8 = QuantLayout(8, 128, has_offsets=False, is_float=True)


def int4_levels(levels: tuple[float, ...]) -> QuantLayout:
    """4.5 bits: bitsandbytes, IQ4_NL. The C++ rounds each level to a multiple of 1/127."""
    return QuantLayout(4, 32, has_offsets=False, levels=levels)


FP4_SIZES = 0, 1, 2, 3, 4, 6, 8, 12  # Doubled, so that they are integers. The fourth bit is a sign.
MXFP4 = int4_levels(tuple(sign * size / 127 for sign in (1, -1) for size in FP4_SIZES))


@dataclass(frozen=True, slots=True)
class QuantizedRows:
    layout: QuantLayout
    codes: NDArray[np.int8]  # [row, column]
    scales: Floats  # [row, group]
    offsets: Floats | None = None

    def __getitem__(self, rows: slice | Indices) -> "QuantizedRows":
        offsets = None if self.offsets is None else self.offsets[rows]
        return QuantizedRows(self.layout, self.codes[rows], self.scales[rows], offsets)

    @staticmethod
    def joined(parts: Sequence["QuantizedRows"]) -> "QuantizedRows":
        fields = zip(*((part.codes, part.scales, part.offsets) for part in parts), strict=True)
        arrays: list[Any] = [None if each[0] is None else np.concatenate(each) for each in fields]
        return QuantizedRows(parts[0].layout, *arrays)

    def columns(self, wanted: range) -> "QuantizedRows":
        """`wanted` must start at a group boundary."""
        size = self.layout.group_size
        groups = np.s_[:, wanted.start // size : -(-wanted.stop // size)]
        codes = self.codes[:, wanted.start : wanted.stop]
        offsets = None if self.offsets is None else self.offsets[groups]
        return QuantizedRows(self.layout, codes, self.scales[groups], offsets)

    def floats(self) -> Floats:
        def spread(factors: Floats) -> Floats:
            return factors.repeat(self.layout.group_size, axis=1)[:, : self.codes.shape[1]]

        levels = np.array(self.layout.levels, np.float32)
        values: Tensor = levels[self.codes] if len(levels) else self.codes
        if self.layout.is_float:
            values = values.view(float8_e4m3fn).astype(np.float32)
        weights: Floats = spread(self.scales) * values
        return weights if self.offsets is None else weights + spread(self.offsets)


@dataclass(frozen=True, slots=True, eq=False)
class Windows:
    """Rows that are each a run of one small array, so that a device can make them by itself."""

    source: Tensor
    starts: Indices
    width: int
    # If this is set, `source` holds codes, and all groups have one scale and offset.
    layout: QuantLayout | None = None
    scale: float = 1.0
    offset: float = 0.0

    def __getitem__(self, rows: slice) -> Tensor | QuantizedRows:
        found = sliding_window_view(self.source, self.width)[self.starts[rows]]
        return self.as_slab(found, partial(np.full, dtype=np.float32))

    def as_slab(
        self, found: Any, full: Callable[[tuple[int, int], float], Any]
    ) -> Tensor | QuantizedRows:
        """`found` has some of the windows, and `full` makes an array of the same kind."""
        if not (layout := self.layout):
            return cast(Tensor, found)
        shape = len(found), -(-self.width // layout.group_size)
        offsets = full(shape, self.offset) if layout.has_offsets else None
        return QuantizedRows(layout, found, full(shape, self.scale), offsets)


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Reads its weights on demand, so that loading never holds a model in memory twice."""

    shape: tuple[int, int]  # Outputs and inputs.
    form: str | QuantLayout  # What `read` returns: one of DTYPES, or a quantized layout.
    read: Callable[[slice], Tensor | QuantizedRows]
    order: Indices | None = None  # GPTQ's act-order: the input that each column multiplies.
    is_sensitive: bool = False  # `--quantization` leaves it alone, as it does an expert router.
    windows: Windows | None = None  # Set for dummy weights. `read` gives the same rows.

    @staticmethod
    def of(rows: Tensor | QuantizedRows | Windows) -> "Matrix":
        if isinstance(rows, Windows):
            shape = len(rows.starts), rows.width
            return Matrix(
                shape, rows.layout or rows.source.dtype.name, rows.__getitem__, windows=rows
            )
        if isinstance(rows, QuantizedRows):
            height, width = rows.codes.shape
            return Matrix((height, width), rows.layout, rows.__getitem__)
        return Matrix((len(rows), rows.shape[1]), rows.dtype.name, rows.__getitem__)

    def slabs(self, scale: int = 1) -> Iterator[slice]:
        height, step = self.shape[0], max(scale * _SLAB_WEIGHTS // self.shape[1], 1)
        return (slice(start, min(start + step, height)) for start in range(0, height, step))

    def floats(self, rows: slice) -> Floats:
        """Read rows as float32, with any act-order undone."""
        slab = self.read(rows)
        values = np.asarray(slab.floats() if isinstance(slab, QuantizedRows) else slab, np.float32)
        return values if self.order is None else values[:, np.argsort(self.order)]

    def as_floats(self, dtype: str) -> "Matrix":
        return Matrix(
            self.shape, dtype, lambda rows: self.floats(rows).astype(DTYPES[dtype], copy=False)
        )

    def columns(self, wanted: range) -> "Matrix":
        """Select columns of a matrix with no `order`. Cutting a group dequantizes it to float16."""
        if isinstance(self.form, QuantLayout) and wanted.start % self.form.group_size:
            return self.as_floats("float16").columns(wanted)
        if windows := self.windows:
            return Matrix.of(
                replace(windows, starts=windows.starts + wanted.start, width=len(wanted))
            )

        def read(rows: slice) -> Tensor | QuantizedRows:
            slab = self.read(rows)
            if isinstance(slab, QuantizedRows):
                return slab.columns(wanted)
            return slab[:, wanted.start : wanted.stop]

        return Matrix((self.shape[0], len(wanted)), self.form, read)

    def with_column_runs(self, runs: Indices, size: int) -> "Matrix":
        """Reorder whole runs of `size` columns. Cutting a group dequantizes it to float16."""
        if isinstance(self.form, QuantLayout) and size % self.form.group_size:
            return self.as_floats("float16").with_column_runs(runs, size)

        def moved(part: Any) -> Any:
            return part.reshape(len(part), len(runs), -1).take(runs, axis=1).reshape(part.shape)

        def read(rows: slice) -> Any:
            if not isinstance(slab := self.read(rows), QuantizedRows):
                return moved(slab)
            offsets = None if slab.offsets is None else moved(slab.offsets)
            return QuantizedRows(slab.layout, moved(slab.codes), moved(slab.scales), offsets)

        return replace(self, read=read, windows=None)

    def take(self, rows: range | NDArray[np.integer]) -> "Matrix":
        """Select rows. Scattered ones, as act-order gives, are read without those between them."""
        if windows := self.windows:
            index = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
            taken = Matrix.of(replace(windows, starts=windows.starts[index]))
            return replace(taken, is_sensitive=self.is_sensitive)

        def read_run(chosen: Indices) -> Any:
            first = int(chosen.min())
            return self.read(slice(first, int(chosen.max()) + 1))[chosen - first]

        def read(wanted: slice) -> Any:
            chosen = np.asarray(rows[wanted], np.int32)
            distinct, places = np.unique(chosen, return_inverse=True)
            runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > _LARGEST_GAP) + 1)
            if len(runs) == 1:
                return read_run(chosen)
            join: Any = np.concatenate if isinstance(self.form, str) else QuantizedRows.joined
            return join([read_run(run) for run in runs])[places]

        return replace(self, shape=(len(rows), self.shape[1]), read=read)

    def loaded_form(self, quantization: Quantization | None) -> str | QuantLayout:
        """The form in memory. `quantization` leaves weights that are already quantized alone."""
        is_quantized_here = quantization and isinstance(self.form, str) and not self.is_sensitive
        return INT8 if is_quantized_here else self.form

    def storage_key(self, quantization: Quantization | None) -> object:
        """Two matrices can be fused into one if their keys are equal."""
        return self.loaded_form(quantization), None if self.order is None else self.order.tobytes()

    def num_bytes(self, quantization: Quantization | None) -> int:
        form = self.loaded_form(quantization)
        size = DTYPES[form].itemsize if isinstance(form, str) else form.bytes_per_weight
        return round(self.shape[0] * self.shape[1] * size)


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    weight: Matrix
    bias: Tensor | None = None

    def as_sensitive(self) -> "Linear":
        return replace(self, weight=replace(self.weight, is_sensitive=True))

    def take(self, outputs: range | NDArray[np.integer]) -> "Linear":
        bias = None if self.bias is None else self.bias[np.asarray(outputs)]
        return Linear(self.weight.take(outputs), bias)
