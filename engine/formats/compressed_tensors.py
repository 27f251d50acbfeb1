"""compressed-tensors checkpoints, as llm-compressor writes them: W4A16, W8A16 and W8A8.

A layer's own tensors show whether it is quantized, and by which of the config's groups. `targets`
and `ignore` are not read, since they name classes and modules of transformers, not tensors.
"""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, field_validator

from baton.engine.formats.fp8 import FP8_TYPES, fp8_matrix
from baton.engine.formats.gptq import act_order, unpack_words
from baton.engine.formats.stored_layer import Block, Grid, StoredLayer
from baton.kernels.dtypes import DTYPES, Tensor
from baton.kernels.matrices import INT4, INT8, INT8_OFFSET, Matrix, QuantizedRows
from baton.runtime.errors import ModelError, UnsupportedModel
from baton.runtime.model_files.config import Size

_Format = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"
]


def _refuse(what: str, is_present: object) -> None:
    if is_present:
        raise UnsupportedModel(
            f"the compressed-tensors quantization in config.json has a {what}, "
            "which is not supported; choose a checkpoint without one"
        )


def _refused(what: str) -> BeforeValidator:
    return BeforeValidator(lambda value: _refuse(what, value))


class _Weights(BaseModel):
    num_bits: Literal[2, 4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: Literal[False] = False
    actorder: bool | str | None = None

    @property
    def tensors(self) -> set[str]:
        """The endings of the tensors that a layer needs, apart from its codes and scales."""
        is_scattered = self.strategy == "group" and self.actorder in (True, "group", "dynamic")
        return {*["_zero_point"] * (not self.symmetric), *["_g_idx"] * is_scattered}

    def block(self, layer: StoredLayer) -> Block:
        if self.strategy == "tensor":
            return layer.shape
        if self.strategy == "channel":
            return 1, layer.shape[1]
        block = (1, self.group_size or 0) if self.strategy == "group" else self.block_structure
        if block is None or block[1] < 1:
            raise ModelError(f"config.json quantizes by {self.strategy}, but gives no size for one")
        return block


class _Activations(BaseModel):
    num_bits: Literal[8] = 8


class _Group(BaseModel):
    format: _Format | None = None
    weights: _Weights
    input_activations: _Activations | None = None
    output_activations: Annotated[None, _refused("scheme for output_activations")] = None

    @field_validator("weights", mode="before")
    @classmethod
    def _quantizes_weights(cls, value: object) -> object:
        _refuse("group that quantizes no weights", not value)
        return value


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"  # The zeros are stored like any other weight.


class CompressedTensors(BaseModel):
    format: _Format
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: Annotated[None, _refused("moe_sparsity_config")] = None
    transform_config: Annotated[None, _refused("transform_config")] = None
    kv_cache_scheme: Annotated[None, _refused("kv_cache_scheme")] = None
    config_groups: dict[str, _Group]

    def matrix(self, layer: StoredLayer) -> Matrix | None:
        tensors, weight = layer.tensors, layer.weight
        if f"{weight}_packed" in tensors:
            return self._packed(layer)
        if tensors.dtype(weight) in FP8_TYPES:
            return fp8_matrix(layer, f"{weight}_scale", self._blocks(layer, "float", 8))
        if tensors.dtype(weight) == "int8":
            return _int_matrix(layer, 8, layer.rows(["int8"]), self._blocks(layer, "int", None))
        return None

    def _packed(self, layer: StoredLayer) -> Matrix:
        name, (outputs, inputs) = f"{layer.weight}_packed", layer.shape
        if layer.is_transposed:
            raise UnsupportedModel(f"{name} packs a transposed matrix, which is not supported")
        widths = {-(-inputs * bits // 32): bits for bits in self._bits()}
        bits = widths.get(layer.find(name, None, ["int32"]).shape[-1], min(self._bits(), default=4))
        words = layer.find(name, (outputs, -(-inputs * bits // 32)), ["int32"])
        layer.tensors.ignore(f"{layer.weight}_shape")

        def codes(rows: slice) -> Tensor:
            return _signed(words.rows(rows), bits)[:, :inputs]

        return _int_matrix(layer, bits, codes, self._blocks(layer, "int", bits))

    def _bits(self) -> set[int]:
        return {group.weights.num_bits for group in self.config_groups.values()}

    def _blocks(self, layer: StoredLayer, kind: str, bits: int | None) -> list[Block]:
        """The blocks of those groups that could have made the layer's tensors."""
        schemes = [group.weights for group in self.config_groups.values()]
        schemes = [each for each in schemes if each.type == kind and bits in (None, each.num_bits)]
        if not schemes:
            raise ModelError(
                f"{layer.name} is quantized to {kind}{bits or 8}, but no group in config.json is; "
                "use the config that came with these weights"
            )
        present = {end for end in ("_zero_point", "_g_idx") if layer.weight + end in layer.tensors}
        if not (complete := [each for each in schemes if each.tensors <= present]):
            missing = layer.weight + min(schemes[0].tensors - present)
            raise ModelError(f"the weights lack {missing}; fetch them again")
        return [each.block(layer) for each in complete]


def _signed(words: Tensor, bits: int) -> Tensor:
    return np.asarray(unpack_words(words, bits) - np.uint8(2 ** (bits - 1))).view(np.int8)


def _int_matrix(
    layer: StoredLayer, bits: int, codes_of: Callable[[slice], Tensor], blocks: list[Block]
) -> Matrix:
    """A weight is `scale * (code - zero point)`, and `codes_of` reads signed codes."""
    weight, (outputs, inputs) = layer.weight, layer.shape
    scales = layer.grid(f"{weight}_scale", blocks, DTYPES)
    size, zeros = scales.block[1], _zero_points(layer, bits, scales.block)
    if size % 32 and size < inputs:
        raise UnsupportedModel(
            f"{layer.name} has groups of {size}; choose a checkpoint with a multiple of 32"
        )
    order = act_order(layer.tensors, f"{weight}_g_idx", inputs, size)
    layout, lift = (INT4, 8) if bits < 8 else (INT8_OFFSET if zeros else INT8, 0)
    layer.ignore_activation_scales()

    def read(rows: slice) -> QuantizedRows:
        groups = range(outputs)[rows], np.arange(0, inputs, layout.group_size)
        codes, factors = codes_of(rows), scales.at(*groups)
        codes = codes if order is None else codes[:, order]
        if not layout.has_offsets:
            return QuantizedRows(layout, codes, factors)
        offsets = -factors * (lift + zeros.at(*groups) if zeros else lift)
        return QuantizedRows(layout, codes + np.int8(lift), factors, offsets)

    return Matrix(layer.shape, layout, read, order)


def _zero_points(layer: StoredLayer, bits: int, block: Block) -> Grid | None:
    name, (outputs, inputs) = f"{layer.weight}_zero_point", layer.shape
    if name not in layer.tensors:
        return None
    if layer.tensors.dtype(name) != "int32" or block[0] > 1:
        return layer.grid(name, [block], ["int8"])
    per_word = 32 // bits  # Unlike the codes, these are packed along the outputs.
    words = layer.find(name, (-(-outputs // per_word), -(-inputs // block[1])), ["int32"])

    def read(rows: slice) -> Tensor:
        first, skipped = divmod(rows.start, per_word)
        points = _signed(words.rows(slice(first, -(-rows.stop // per_word))).T, bits).T
        return points[skipped : skipped + rows.stop - rows.start]

    return Grid(block, read)
