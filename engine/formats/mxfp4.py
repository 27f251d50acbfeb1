"""MXFP4 as gpt-oss ships it: 4-bit floats, and a power of two for each 32 of them."""

import numpy as np
from pydantic import BaseModel

from baton.engine.formats.stored_layer import StoredLayer, nibbles
from baton.kernels.dtypes import Floats, Tensor
from baton.kernels.matrices import MXFP4, Matrix, QuantizedRows
from baton.runtime.errors import ModelError

with np.errstate(over="ignore"):
    _SCALES = (127 * 2.0 ** (np.arange(256) - 128)).astype(np.float32)


def mxfp4_scales(exponents: Tensor) -> Floats:
    """An exponent has a bias of 127, and one more undoes the doubling of the levels."""
    return _SCALES.take(exponents)


class Mxfp4(BaseModel):
    def matrix(self, layer: StoredLayer) -> Matrix | None:
        """The blocks have a row for each output, even where plain weights are transposed."""
        name, (outputs, inputs) = layer.name, layer.shape
        if f"{name}_blocks" not in layer.tensors:
            return None
        if inputs % 32:
            raise ModelError(f"{name} has {inputs} inputs, but MXFP4 needs a multiple of 32")
        blocks = layer.find(f"{name}_blocks", (outputs, inputs // 32, 16), ["uint8"])
        exponents = layer.find(f"{name}_scales", (outputs, inputs // 32), ["uint8"])

        def read(rows: slice) -> QuantizedRows:
            codes = nibbles(blocks.rows(rows)).view(np.int8).reshape(-1, inputs)
            return QuantizedRows(MXFP4, codes, mxfp4_scales(exponents.rows(rows)))

        return Matrix(layer.shape, MXFP4, read)
