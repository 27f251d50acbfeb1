"""Rearranging weights, once, into the panels that the C++ tiles read front to back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from baton.kernels.layout import map_zeros
from baton.kernels.native import abi
from baton.kernels.spec import DTYPES, Linear, Tensor

_SLAB_BYTES = 32 << 20
_CACHE_LINE_BYTES = 64


class Packer:
    """Owns the memory behind every pointer that it hands out."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._slabs: list[Tensor] = []
        self._spare = np.empty(0, np.uint8)

    def floats(self, values: ArrayLike) -> int:
        """The address of `values` as fp32."""
        flat = np.ravel(values)
        kept = self._allocate(flat.shape, DTYPES["float32"])
        kept[:] = flat
        return int(kept.ctypes.data)

    def stacked(self, *parts: Linear) -> abi.Matrix:
        """One matrix whose output columns are those of `parts`, one after another."""
        weights, biases = _agree(parts)
        weight = weights[0] if len(parts) == 1 else np.concatenate(weights)
        bias = self._cut(np.concatenate(biases), 2) if biases else None
        return self._matrix(self._cut(weight, 2), bias)

    def paired(self, first: Linear, second: Linear) -> abi.Matrix:
        """One matrix whose panels each hold a vector of `first` and the same one of `second`."""

        def side_by_side(tensors: list[Tensor]) -> Tensor:
            return np.concatenate([self._cut(tensor, 1) for tensor in tensors], axis=1)

        weights, biases = _agree((first, second))
        return self._matrix(side_by_side(weights), side_by_side(biases) if biases else None)

    def _cut(self, tensor: Tensor, num_vectors: int) -> Tensor:
        """[column, ...] as [panel, vector, lane, ...], padded with zero columns."""
        if missing := -len(tensor) % (num_vectors * self._lanes):
            tensor = np.concatenate([tensor, np.zeros((missing, *tensor.shape[1:]), tensor.dtype)])
        return tensor.reshape(-1, num_vectors, self._lanes, *tensor.shape[1:])

    def _matrix(self, weight: Tensor, bias: Tensor | None) -> abi.Matrix:
        # [panel, depth, lane, vector] for bf16 (see `load_weights`), else [..., vector, lane].
        order = (0, 3, 2, 1) if weight.dtype == DTYPES["bfloat16"] else (0, 3, 1, 2)
        # NumPy moves integers much faster than types that it does not know.
        arranged = weight.view(f"u{weight.itemsize}").transpose(order)
        panels = self._allocate(arranged.shape, arranged.dtype)
        panels[:] = arranged
        return abi.Matrix(
            panels=panels.ctypes.data,
            bias=None if bias is None else self.floats(bias),
            num_panels=panels.shape[0],
            depth=panels.shape[1],
            dtype=abi.DTYPE_CODES[weight.dtype.name],
        )

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """Matrices share slabs, since most are too small to get huge pages of their own."""
        num_bytes = int(np.prod(shape)) * dtype.itemsize
        if num_bytes > len(self._spare):
            self._spare = map_zeros(max(num_bytes, _SLAB_BYTES))
            self._slabs.append(self._spare)
        taken = self._spare[:num_bytes]
        self._spare = self._spare[num_bytes + -num_bytes % _CACHE_LINE_BYTES :]
        return taken.view(dtype).reshape(shape)


def _agree(parts: Sequence[Linear]) -> tuple[list[Tensor], list[Tensor]]:
    """The weights in one type that loses nothing, and a bias for every part or for none."""
    weights = [part.weight for part in parts]
    if len({weight.dtype for weight in weights}) > 1:
        weights = [weight.astype(np.float32) for weight in weights]
    if all(part.bias is None for part in parts):
        return weights, []
    biases = (np.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts)
    return weights, [bias.astype(np.float32) for bias in biases]
