"""A model's matrices and vectors, however they are stored. Matrices are read lazily."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from baton.engine.formats.bnb import BitsAndBytes
from baton.engine.formats.ggml import BLOCK_TYPES, block_matrix
from baton.engine.formats.gptq import Awq, Gptq
from baton.engine.formats.tensor_index import StoredTensor, TensorIndex
from baton.kernels.dtypes import DTYPES, Tensor
from baton.kernels.matrices import Linear, Matrix, QuantizedRows
from baton.runtime.errors import ModelError, UnsupportedModel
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
    ) -> None:
        """`dtype` is `--dtype`. `on_progress` goes from 0 to 1 as the matrices are read."""
        self.tensors = TensorIndex(model)
        self._quant_method, self._dtype, self._on_progress = quant_method, dtype, on_progress
        self._num_weights = self._num_read = 0

    def matrix(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Matrix:
        """Find `{name}.weight`. If `is_transposed`, it is stored as [inputs, outputs]."""
        shape, method = (outputs, inputs), self._quant_method
        matrix = method.matrix(self.tensors, name, shape) if method else None
        if matrix is None:
            matrix = _as_matrix(self._find(f"{name}.weight", shape, is_transposed), is_transposed)
        return self._loaded(name, matrix)

    def stacked(self, name: str, shape: tuple[int, int, int], is_transposed: bool) -> list[Linear]:
        """Find the experts that share one tensor of [expert, outputs, inputs], and their biases."""
        count, outputs, _ = shape
        stored = name if name in self.tensors else f"{name}.weight"
        tensor = self._find(stored, shape, is_transposed)
        matrices = (_as_matrix(tensor.item(n), is_transposed) for n in range(count))
        biases: Iterable[Tensor | None] = [None] * count
        for bias in {f"{name}.bias", f"{name}_bias"}.intersection(self.tensors):
            biases = self.tensors.find(bias, (count, outputs), DTYPES).whole()
        return [Linear(self._loaded(name, m), b) for m, b in zip(matrices, biases, strict=True)]

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensors.find(name, (size,), DTYPES).whole()

    def bias(self, name: str, size: int) -> Tensor | None:
        return self.vector(f"{name}.bias", size) if f"{name}.bias" in self.tensors else None

    def _find(self, name: str, shape: tuple[int, ...], is_transposed: bool) -> StoredTensor:
        if is_transposed:
            return self.tensors.find(name, (*shape[:-2], shape[-1], shape[-2]), DTYPES)
        return self.tensors.find(name, shape, {*DTYPES, *BLOCK_TYPES})

    def _loaded(self, name: str, matrix: Matrix) -> Matrix:
        """The matrix in the type that `--dtype` asks for. Reading it reports progress."""
        if self._dtype == "float32":
            matrix = matrix.as_floats("float32")
        elif self._dtype in DTYPES and matrix.form in DTYPES.keys() - {self._dtype}:
            matrix = Matrix(matrix.shape, self._dtype, partial(_cast, matrix, name, self._dtype))
        self._num_weights += matrix.shape[0] * matrix.shape[1]
        return replace(matrix, read=partial(self._read, matrix))

    def _read(self, matrix: Matrix, rows: slice) -> Tensor | QuantizedRows:
        self._num_read += len(range(matrix.shape[0])[rows]) * matrix.shape[1]
        self._on_progress(min(self._num_read / self._num_weights, 1))
        return matrix.read(rows)


def _as_matrix(tensor: StoredTensor, is_transposed: bool) -> Matrix:
    height, width = tensor.shape
    if is_transposed:
        return Matrix((width, height), tensor.dtype, lambda rows: tensor.whole()[:, rows].T)
    is_plain = tensor.dtype in DTYPES
    return Matrix((height, width), tensor.dtype, tensor.rows) if is_plain else block_matrix(tensor)


def _cast(matrix: Matrix, name: str, dtype: str, rows: slice) -> Tensor:
    with np.errstate(over="ignore"):
        slab = matrix.floats(rows).astype(DTYPES[dtype])
    if dtype == "float16" and np.isinf(slab).any():
        raise ModelError(f"{name} has values too large for float16; use --dtype auto")
    return slab
