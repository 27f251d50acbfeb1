"""FP8 checkpoints, which have a scale for each block, each row or each whole matrix."""

from collections.abc import Iterable
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator

from baton.engine.formats.stored_layer import Block, StoredLayer
from baton.kernels.dtypes import DTYPES, Floats
from baton.kernels.matrices import FP8, Matrix, QuantizedRows
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import Size

FP8_TYPES = "float8_e4m3fn", "float8_e5m2"


class Fp8(BaseModel):
    weight_block_size: tuple[Size, Size] = 128, 128
    activation_scheme: Annotated[
        Literal["dynamic", "static"], BeforeValidator(lambda value: str(value).lower())
    ] = "dynamic"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"

    def matrix(self, layer: StoredLayer) -> Matrix | None:
        if layer.tensors.dtype(layer.weight) not in FP8_TYPES:
            return None
        # Despite its name, `weight_scale_inv` multiplies the codes just as `weight_scale` does.
        name = f"{layer.weight}_scale"
        name = name if name in layer.tensors else f"{name}_inv"
        return fp8_matrix(layer, name, [self.weight_block_size, (1, layer.shape[1]), layer.shape])


def fp8_matrix(layer: StoredLayer, scales_name: str, blocks: Iterable[Block]) -> Matrix:
    """The exact weights: as `FP8` if that is wanted and can hold them, and otherwise as floats."""
    codes_of, (outputs, inputs) = layer.rows(FP8_TYPES), layer.shape
    scales = layer.grid(scales_name, blocks, [*DTYPES, "float8_e8m0fnu"])
    layer.ignore_activation_scales()

    def read_codes(rows: slice) -> QuantizedRows:
        codes = codes_of(rows).view(np.int8)
        factors = scales.at(range(outputs)[rows], np.arange(0, inputs, FP8.group_size))
        if (codes & 0x7F).max() == 0x7F or not np.isfinite(factors).all():
            raise ModelError(f"{layer.name} has weights that are not finite; fetch it again")
        return QuantizedRows(FP8, codes, factors)

    def read(rows: slice) -> Floats:
        codes = codes_of(rows)
        # A table is several times faster than `astype`.
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
        weights: Floats = values.take(codes.view(np.uint8))
        weights *= scales.at(range(outputs)[rows], np.arange(inputs))
        return weights

    has_whole_groups = scales.block[1] % FP8.group_size == 0 or scales.block[1] == inputs
    if layer.keeps_fp8 and has_whole_groups and layer.tensors.dtype(layer.weight) == FP8_TYPES[0]:
        return Matrix(layer.shape, FP8, read_codes)
    return Matrix(layer.shape, "float32", read)
