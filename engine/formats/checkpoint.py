"""A model's matrices and vectors, however they are stored. Matrices are read lazily."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from baton.engine.formats.bnb import BitsAndBytes
from baton.engine.formats.compressed_tensors import CompressedTensors
from baton.engine.formats.fp8 import Fp8
from baton.engine.formats.ggml import BLOCK_TYPES, block_matrix
from baton.engine.formats.gptq import Awq, Gptq
from baton.engine.formats.mxfp4 import Mxfp4
from baton.engine.formats.scales import ScaleCheck, as_int8, scaled
from baton.engine.formats.stored_layer import StoredLayer
from baton.engine.formats.tensor_index import TensorIndex
from baton.kernels.dtypes import DTYPES, Tensor
from baton.kernels.matrices import FP8, Linear, Matrix, QuantizedRows
from baton.runtime.errors import ModelError, UnsupportedModel
from baton.runtime.model_files.config import parse_config
from baton.runtime.model_files.locate import ModelFiles

# Each has a `matrix` method, which returns None for a layer that was left unquantized. If no layout
# can hold a layer's weights, it returns them as floats, which are then rounded to 8 bits.
QuantMethod = Awq | Gptq | BitsAndBytes | CompressedTensors | Fp8 | Mxfp4

_METHODS: dict[str, type[QuantMethod]] = {
    "awq": Awq,
    "gptq": Gptq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}


def read_quant_method(config: Mapping[str, Any]) -> QuantMethod | None:
    if (values := config.get("quantization_config")) is None:
        return None
    method = str(values.get("quant_method") if isinstance(values, dict) else values)
    if method not in _METHODS:
        raise UnsupportedModel(
            f"the quantization {method:.80} is not supported; "
            f"choose a model that is unquantized, GGUF or one of {', '.join(_METHODS)}"
        )
    source = f"the {method} quantization in config.json"
    return parse_config(_METHODS[method], values, source)


class Checkpoint:
    def __init__(
        self,
        model: ModelFiles,
        quant_method: QuantMethod | None,
        dtype: str,
        on_progress: Callable[[float], object],
        keeps_fp8: bool = False,
    ) -> None:
        """`dtype` is `--dtype`. `on_progress` goes from 0 to 1 as the matrices are read."""
        self.tensors, self._keeps_fp8 = TensorIndex(model), keeps_fp8
        self._quant_method, self._dtype, self._on_progress = quant_method, dtype, on_progress
        self._num_weights = self._num_read = 0
        self._scale_check = ScaleCheck()
        self._vectors: set[str] = set()

    def matrix(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Matrix:
        """Find `{name}.weight`. If `is_transposed`, it is stored as [inputs, outputs]."""
        return self._loaded(StoredLayer(self.tensors, name, (outputs, inputs), is_transposed))

    def stacked(self, name: str, shape: tuple[int, int, int], is_transposed: bool) -> list[Linear]:
        """Find the experts that share one tensor of [expert, outputs, inputs], and their biases."""
        count, outputs, inputs = shape
        first = StoredLayer(self.tensors, name, (outputs, inputs), is_transposed, count)
        matrices = [self._loaded(replace(first, index=index)) for index in range(count)]
        biases: Iterable[Tensor | None] = [None] * count
        for bias in {f"{name}.bias", f"{name}_bias"}.intersection(self.tensors):
            biases = self.tensors.find(bias, (count, outputs), DTYPES).whole()
        return list(map(Linear, matrices, biases))

    def vector(self, name: str, size: int) -> Tensor:
        self._vectors.add(name)
        return self.tensors.find(name, (size,), DTYPES).whole()

    def bias(self, name: str, size: int) -> Tensor | None:
        return self.vector(f"{name}.bias", size) if f"{name}.bias" in self.tensors else None

    def _unquantized_or_gguf(self, layer: StoredLayer) -> Matrix:
        dtype = self.tensors.dtype(layer.weight)
        if dtype not in BLOCK_TYPES:
            return Matrix(layer.shape, str(dtype), layer.rows(DTYPES))
        matrix = block_matrix(layer.find(layer.weight, layer.shape, BLOCK_TYPES))
        # NVFP4 has a second scale for a whole matrix. A family that reads it applies it itself.
        name = f"{layer.name}.scale"
        if dtype == "NVFP4":
            self.tensors.ignore(f"{layer.name}.input_scale")
            if name in self.tensors and name not in self._vectors:
                return scaled(matrix, layer.grid(name, [layer.shape], DTYPES))
        return matrix

    def _loaded(self, layer: StoredLayer) -> Matrix:
        """The matrix in the type that `--dtype` asks for. Reading it reports progress."""
        layer = replace(layer, keeps_fp8=self._keeps_fp8)
        name, quantized = layer.name, self._quant_method and self._quant_method.matrix(layer)
        matrix = quantized or self._unquantized_or_gguf(layer)
        if self._dtype == "float32":
            matrix = matrix.as_floats("float32")
        elif matrix.form != FP8 and (quantized or matrix.form not in DTYPES):
            matrix = as_int8(matrix) if matrix.form in DTYPES else matrix
            matrix = self._scale_check.checked(name, matrix)
        elif self._dtype in DTYPES and matrix.form in DTYPES.keys() - {self._dtype}:
            matrix = Matrix(matrix.shape, self._dtype, partial(_cast, matrix, name, self._dtype))
        self._num_weights += matrix.shape[0] * matrix.shape[1]
        return replace(matrix, read=partial(self._read, matrix))

    def _read(self, matrix: Matrix, rows: slice) -> Tensor | QuantizedRows:
        self._num_read += len(range(matrix.shape[0])[rows]) * matrix.shape[1]
        self._on_progress(min(self._num_read / self._num_weights, 1))
        return matrix.read(rows)


def _cast(matrix: Matrix, name: str, dtype: str, rows: slice) -> Tensor:
    with np.errstate(over="ignore"):
        slab = matrix.floats(rows).astype(DTYPES[dtype])
    if dtype == "float16" and np.isinf(slab).any():
        raise ModelError(f"{name} has values too large for float16; use --dtype auto")
    return slab
