"""GPTQ and AWQ checkpoints. Both pack codes into 32-bit words, with a zero point for each group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator

from baton.engine.formats.stored_layer import StoredLayer, kept_between_slabs, nibbles
from baton.engine.formats.tensor_index import TensorIndex
from baton.kernels.dtypes import DTYPES, Indices, Tensor
from baton.kernels.matrices import INT4, INT8_OFFSET, Matrix, QuantizedRows
from baton.runtime.errors import ModelError

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's eight outputs.
_Lower = BeforeValidator(lambda value: str(value).lower())


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Unpack words into codes along the last axis, lowest bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        return nibbles(octets).reshape(len(words), -1)
    fields = [octets >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(len(words), -1)


class _Grouped(BaseModel):
    bits: int
    group_size: int = 128  # -1 means one group for each row.

    def _checked_group_size(self, name: str, shape: tuple[int, int]) -> int:
        outputs, inputs = shape
        size = inputs if self.group_size == -1 else self.group_size
        if size <= 0 or size % 32 or inputs % 32 or outputs % (32 // self.bits):
            raise ModelError(
                f"{name} is {list(shape)} in groups of {size}; "
                "choose a checkpoint whose groups and inputs are multiples of 32"
            )
        return size


@dataclass(frozen=True, slots=True)
class _Layer:
    """A layer's tensors with a row for each output. Files store the transpose, so all is read."""

    codes: Callable[[slice], Tensor]
    scales: Tensor
    zeros: Tensor


def _matrix(
    shape: tuple[int, int],
    bits: int,
    group_size: int,
    load: Callable[[], _Layer],
    order: Indices | None = None,
) -> Matrix:
    layout, middle = (INT8_OFFSET, 128) if bits == 8 else (INT4, 0)
    groups = np.arange(0, shape[1], layout.group_size) // group_size

    def read(rows: slice) -> QuantizedRows:
        layer = kept_between_slabs(load, is_last=rows.stop >= shape[0])
        codes, scales = layer.codes(rows), layer.scales[rows].astype(np.float32)
        offsets = scales * (middle - layer.zeros[rows].astype(np.float32))
        codes = (codes if order is None else codes[:, order]) - np.uint8(middle)
        return QuantizedRows(layout, codes.view(np.int8), scales[:, groups], offsets[:, groups])

    return Matrix(shape, layout, read, order)


class Gptq(_Grouped):
    bits: Literal[2, 4, 8]
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _Lower] = "gptq"
    is_marlin_format: Literal[False] = False

    def matrix(self, layer: StoredLayer) -> Matrix | None:
        tensors, name, shape = layer.tensors, layer.name, layer.shape
        if f"{name}.qweight" not in tensors:
            return None
        (outputs, inputs), bits, size = shape, self.bits, self._checked_group_size(name, shape)
        num_groups = -(-inputs // size)
        words = tensors.find(f"{name}.qweight", (inputs * bits // 32, outputs), ["int32"])
        zeros = tensors.find(f"{name}.qzeros", (num_groups, outputs * bits // 32), ["int32"])
        scales = tensors.find(f"{name}.scales", (num_groups, outputs), DTYPES)
        zero_bias = int(self.checkpoint_format == "gptq")  # Version 1 stores zero points minus 1.

        def load() -> _Layer:
            packed = words.whole().T
            points = unpack_words(zeros.whole(), bits) + np.uint8(zero_bias) & (2**bits - 1)
            return _Layer(lambda rows: unpack_words(packed[rows], bits), scales.whole().T, points.T)

        return _matrix(shape, bits, size, load, act_order(tensors, f"{name}.g_idx", inputs, size))


def act_order(tensors: TensorIndex, name: str, inputs: int, group_size: int) -> Indices | None:
    """With act-order, a group's inputs are scattered. Return the order that regroups them."""
    if name not in tensors:
        return None
    tensor = tensors.find(name, (inputs,), ["int32"])
    groups, sequential = tensor.whole(), np.arange(inputs) // group_size
    if np.array_equal(groups, sequential) or (groups == -1).all():  # -1 means never assigned.
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], sequential):
        raise ModelError(f"{name} in {tensor.file} does not make groups of {group_size}")
    return order


class Awq(_Grouped):
    bits: Literal[4] = 4
    version: Annotated[Literal["gemm"], _Lower] = "gemm"
    format: Annotated[Literal["gemm"], _Lower] = "gemm"
    zero_point: Literal[True] = True

    def matrix(self, layer: StoredLayer) -> Matrix | None:
        tensors, name, shape = layer.tensors, layer.name, layer.shape
        if f"{name}.qweight" not in tensors:
            return None
        (outputs, inputs), size = shape, self._checked_group_size(name, shape)
        num_groups = -(-inputs // size)
        words = tensors.find(f"{name}.qweight", (inputs, outputs // 8), ["int32"])
        zeros = tensors.find(f"{name}.qzeros", (num_groups, outputs // 8), ["int32"])
        scales = tensors.find(f"{name}.scales", (num_groups, outputs), DTYPES)

        def by_output(packed: Tensor, rows: slice) -> Tensor:
            wanted = np.arange(outputs)[rows]
            shifts = 4 * np.take(_AWQ_ORDER, wanted % 8).astype(np.int32)[:, None]
            return (packed[wanted // 8] >> shifts).astype(np.uint8) & 15

        def load() -> _Layer:
            packed = np.ascontiguousarray(words.whole().T)
            points = by_output(zeros.whole().T, slice(None))
            return _Layer(lambda rows: by_output(packed, rows), scales.whole().T, points)

        return _matrix(shape, 4, size, load)
