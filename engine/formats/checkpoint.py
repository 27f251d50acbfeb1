"""A model's matrices and vectors, however they are stored. Matrices are read lazily."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from baton.engine.formats.bnb import BitsAndBytes
from baton.engine.formats.ggml import BLOCK_TYPES, block_matrix
from baton.engine.formats.gptq import Awq, Gptq
from baton.engine.formats.tensor_index import StoredTensor, TensorIndex
from baton.kernels.matrices import Matrix, QuantizedRows
from baton.kernels.spec import DTYPES, Tensor
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import parse_config
from baton.runtime.model_files.locate import ModelFiles

# Each has a `matrix` method, which returns None for a layer that was left unquantized.
QuantMethod = Awq | Gptq | BitsAndBytes

_METHODS: dict[str, type[QuantMethod]] = {"awq": Awq, "gptq": Gptq, "bitsandbytes": BitsAndBytes}


def read_quant_method(config: Mapping[str, Any]) -> QuantMethod | None:
    if (values := config.get("quantization_config")) is None:
        return None
    method = str(values.get("quant_method") if isinstance(values, dict) else values)
    if method not in _METHODS:
        raise ModelError(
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
    ) -> None:
        """`dtype` is `--dtype`. `on_progress` goes from 0 to 1 as the matrices are read."""
        self.tensors = TensorIndex(model)
        self._quant_method, self._dtype, self._on_progress = quant_method, dtype, on_progress
        self._num_weights = self._num_read = 0

    def matrix(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Matrix:
        """Find `{name}.weight`. If `is_transposed`, it is stored as [inputs, outputs]."""
        shape, method = (outputs, inputs), self._quant_method
        matrix = method.matrix(self.tensors, name, shape) if method else None
        if matrix is None and is_transposed:
            matrix = _transposed(self.tensors.find(f"{name}.weight", (inputs, outputs), DTYPES))
        elif matrix is None:
            tensor = self.tensors.find(f"{name}.weight", shape, {*DTYPES, *BLOCK_TYPES})
            is_plain = tensor.dtype in DTYPES
            matrix = Matrix(shape, tensor.dtype, tensor.rows) if is_plain else block_matrix(tensor)
        if self._dtype == "float32":
            matrix = matrix.as_floats("float32")
        elif self._dtype in DTYPES and matrix.form in DTYPES.keys() - {self._dtype}:
            matrix = Matrix(shape, self._dtype, partial(_cast, matrix, name, self._dtype))
        self._num_weights += outputs * inputs
        return replace(matrix, read=partial(self._read, matrix))

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensors.find(name, (size,), DTYPES).whole()

    def bias(self, name: str, size: int) -> Tensor | None:
        return self.vector(f"{name}.bias", size) if f"{name}.bias" in self.tensors else None

    def _read(self, matrix: Matrix, rows: slice) -> Tensor | QuantizedRows:
        self._num_read += len(range(matrix.shape[0])[rows]) * matrix.shape[1]
        self._on_progress(min(self._num_read / self._num_weights, 1))
        return matrix.read(rows)


def _transposed(tensor: StoredTensor) -> Matrix:
    inputs, outputs = tensor.shape
    return Matrix((outputs, inputs), tensor.dtype, lambda rows: tensor.whole()[:, rows].T)


def _cast(matrix: Matrix, name: str, dtype: str, rows: slice) -> Tensor:
    with np.errstate(over="ignore"):
        slab = matrix.floats(rows).astype(DTYPES[dtype])
    if dtype == "float16" and np.isinf(slab).any():
        raise ModelError(f"{name} has values too large for float16; use --dtype auto")
    return slab
