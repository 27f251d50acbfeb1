"""Makes scales for weights that have none, and checks that the kernels' float16 can hold them."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from baton.engine.formats.stored_layer import Grid
from baton.kernels.matrices import INT8, Matrix, QuantizedRows
from baton.runtime.errors import ModelError

_FLOAT16 = np.finfo(np.float16)
_TOLERANCE = 0.01  # Of the largest scale, the most by which rounding may move any scale.
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")


def as_int8(matrix: Matrix) -> Matrix:
    """Round floats to 8 bits, which changes normally distributed weights by about 0.5%."""

    def read(rows: slice) -> QuantizedRows:
        values, width = matrix.floats(rows), matrix.shape[1]
        if padding := -width % INT8.group_size:
            values = np.pad(values, ((0, 0), (0, padding)))
        groups = values.reshape(len(values), -1, INT8.group_size)
        # The bits of a float sort like its size, and NumPy compares integers faster.
        scales = (groups.view(np.int32) & 0x7FFFFFFF).max(axis=2).view(np.float32) / 127
        with np.errstate(invalid="ignore"):  # `ScaleCheck` reports weights that are not finite.
            codes = np.rint(groups / np.maximum(scales, 1e-37)[..., None]).astype(np.int8)
        return QuantizedRows(INT8, codes.reshape(len(values), -1)[:, :width], scales)

    return Matrix(matrix.shape, INT8, read)


def scaled(matrix: Matrix, factors: Grid) -> Matrix:
    """Multiply each row of a quantized matrix that has no offsets by its factor."""

    def read(rows: slice) -> QuantizedRows:
        slab = _read(matrix, rows)
        factor = factors.at(range(matrix.shape[0])[rows], np.zeros(1, int))
        return replace(slab, scales=slab.scales * factor)

    return replace(matrix, read=read)


class ScaleCheck:
    """Refuses a matrix, as it is read, if float16 scales would change it.

    Real models have rows, and whole experts, that training left close to zero. Rounding those does
    no harm, so an error is measured against the matrix and the same matrix of all other experts.
    """

    def __init__(self) -> None:
        self._peers: defaultdict[str, list[Matrix]] = defaultdict(list)
        self._largest: dict[str, float] = {}  # The largest scale that has been seen among peers.

    def checked(self, name: str, matrix: Matrix) -> Matrix:
        key = _EXPERT_NUMBER.sub("", name)
        self._peers[key].append(matrix)
        return replace(matrix, read=partial(self._read, name, key, matrix))

    def _read(self, name: str, key: str, matrix: Matrix, rows: slice) -> QuantizedRows:
        slab = _read(matrix, rows)
        for factors in slab.scales, slab.offsets:
            if factors is not None and not (size := abs(factors).max()) <= float(_FLOAT16.max):
                remedy = "use --dtype float32" if np.isfinite(size) else "fetch it again"
                raise ModelError(f"{name} has a scale of {size:.3g}, beyond float16; {remedy}")
        largest, error = _largest_and_error(slab)
        unread = (_read(peer, each) for peer in self._peers[key] for each in peer.slabs())
        self._largest[key] = max(largest, self._largest.get(key, 0))
        while error > _TOLERANCE * self._largest[key]:
            if (other := next(unread, None)) is None:
                raise ModelError(
                    f"{name} has no scale above {self._largest[key]:.3g}, "
                    "which is too small for float16; use --dtype float32"
                )
            self._largest[key] = max(self._largest[key], _largest_and_error(other)[0])
        return slab


def _read(matrix: Matrix, rows: slice) -> QuantizedRows:
    slab = matrix.read(rows)
    assert isinstance(slab, QuantizedRows)
    return slab


def _largest_and_error(slab: QuantizedRows) -> tuple[float, float]:
    """The largest scale as the C++ keeps it, and the largest rounding error if that matters."""
    scales = slab.scales / 127 if slab.layout.levels else slab.scales
    if (largest := float(np.abs(scales).max())) >= float(_FLOAT16.smallest_normal):
        return largest, 0
    return largest, float(np.abs(scales - scales.astype(np.float16)).max())
