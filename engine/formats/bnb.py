"""bitsandbytes NF4 and FP4 checkpoints: a 4-bit code picks one of 16 levels, scaled per block."""

import json
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from baton.engine.formats.stored_layer import StoredLayer
from baton.engine.formats.tensor_index import TensorIndex
from baton.kernels.dtypes import DTYPES, Floats, Tensor
from baton.kernels.matrices import Matrix, QuantizedRows, int4_levels
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import Size, parse_config


class _QuantState(BaseModel):
    shape: tuple[int, int]
    blocksize: Annotated[Size, Field(multiple_of=32)]
    nested_blocksize: Size | None = None  # Set with double quantization of the scales.
    nested_offset: float = 0


class BitsAndBytes(BaseModel):
    load_in_4bit: Literal[True]

    def matrix(self, layer: StoredLayer) -> Matrix | None:
        tensors, name, shape = layer.tensors, layer.weight, layer.shape
        if (state := _read_state(tensors, name)) is None:
            return None
        outputs, inputs = shape
        if state.shape != shape or inputs % 32:
            raise ModelError(
                f"{name} is {list(state.shape)}, but must be {list(shape)} "
                "with inputs that are a multiple of 32"
            )
        # Some trainers save the packed bytes under a floating-point dtype.
        stored_as = tensors.find(name, None, ["uint8", *DTYPES]).dtype
        per_item = 2 * (DTYPES[stored_as].itemsize if stored_as in DTYPES else 1)
        items = tensors.find(name, (outputs * inputs // per_item, 1), [stored_as])
        levels = tensors.find(f"{name}.quant_map", (16,), DTYPES).whole().astype(np.float32)
        if not (abs(levels) <= 1).all():
            raise ModelError(f"{name}.quant_map in {items.file} has levels beyond ±1")
        layout = int4_levels(tuple(levels.tolist()))
        scales_of = _BlockScales(tensors, name, state)

        def read(rows: slice) -> QuantizedRows:
            first, end = (row * inputs for row in rows.indices(outputs)[:2])
            octets = items.rows(slice(first // per_item, end // per_item)).view(np.uint8).ravel()
            codes = np.stack([octets >> 4, octets & 15], axis=-1).view(np.int8).reshape(-1, inputs)
            scales = scales_of(np.arange(first, end, layout.group_size) // state.blocksize)
            return QuantizedRows(layout, codes, scales.reshape(-1, inputs // 32))

        return Matrix(shape, layout, read)


class _BlockScales:
    def __init__(self, tensors: TensorIndex, name: str, state: _QuantState) -> None:
        count = -(-state.shape[0] * state.shape[1] // state.blocksize)
        nested = state.nested_blocksize
        self._state = state
        self._absmax = tensors.find(f"{name}.absmax", (count,), ["uint8"] if nested else DTYPES)
        if nested:
            self._levels = tensors.find(f"{name}.nested_quant_map", (256,), DTYPES)
            self._scales = tensors.find(f"{name}.nested_absmax", (-(-count // nested),), DTYPES)

    def __call__(self, blocks: Tensor) -> Floats:
        first = int(blocks[0])
        absmax = self._absmax.rows(slice(first, int(blocks[-1]) + 1))[blocks - first]
        if nested := self._state.nested_blocksize:
            absmax = self._levels.whole()[absmax] * self._scales.whole()[blocks // nested]
            absmax = absmax + self._state.nested_offset
        return np.asarray(absmax, np.float32)


def _read_state(tensors: TensorIndex, name: str) -> _QuantState | None:
    for key in (f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")):
        if key in tensors:
            tensor = tensors.find(key, None, ["uint8"])
            try:
                values = dict(json.loads(tensor.whole().tobytes()))
            except (ValueError, TypeError, RecursionError) as error:
                raise ModelError(f"{key} in {tensor.file} is damaged; fetch it again") from error
            return parse_config(_QuantState, values, f"{key} in {tensor.file}")
    return None
