"""Uploads weights to a GPU a slab at a time, so that the host never holds a whole matrix."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch.nn import functional

from baton.kernels.device_memory import to_tensor
from baton.kernels.dtypes import ModelSpec, Quantization, Tensor
from baton.kernels.matrices import INT8, Matrix, QuantizedRows, QuantLayout
from baton.kernels.triton.operands import CODED_COLUMNS, CodedMatrix, DeviceNorm, HeadOptions
from baton.kernels.weights import LayerWeights, Linear, Norm, Weights

Multiply = Callable[[torch.Tensor, CodedMatrix, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True, slots=True)
class DeviceLinear:
    weight: torch.Tensor | CodedMatrix
    bias: torch.Tensor | None
    order: torch.Tensor | None

    def apply(self, x: torch.Tensor, multiply: Multiply) -> torch.Tensor:
        x = x if self.order is None else x.index_select(1, self.order)
        if isinstance(self.weight, CodedMatrix):
            return multiply(x, self.weight, self.bias)
        return functional.linear(x, self.weight, self.bias)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Copy rows out in fp32, for an embedding lookup."""
        if isinstance(self.weight, CodedMatrix):
            return self.weight.floats(indices).contiguous()
        return self.weight.index_select(0, indices).float()


@dataclass(frozen=True, slots=True)
class DeviceLayer:
    """Matrices with the same storage type are fused. The outputs of a list are concatenated."""

    attention_norm: DeviceNorm | None
    qkv: list[DeviceLinear]
    heads: HeadOptions
    output: list[DeviceLinear]
    mlp_norm: DeviceNorm | None
    up: list[DeviceLinear]  # The gate first, if there is one.
    is_gated: bool
    down: list[DeviceLinear]


def product_type(
    weights: Weights, quantization: Quantization | None, device: torch.device
) -> torch.dtype:
    """The dtype of most weights. Quantized ones expand to bfloat16, or float16 before sm_80."""
    sizes: Counter[str | None] = Counter()
    for matrix in (linear.weight for layer in weights.layers for linear in layer.linears()):
        form = matrix.loaded_form(quantization)
        sizes[form if isinstance(form, str) else None] += matrix.shape[0] * matrix.shape[1]
    if name := sizes.most_common(1)[0][0]:
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


@dataclass(frozen=True, slots=True)
class Loader:
    spec: ModelSpec
    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | None = None

    def layer(self, weights: LayerWeights) -> DeviceLayer:
        return DeviceLayer(
            self.norm(weights.attention_norm),
            self._joined(weights.query, weights.key, weights.value),
            self.head_options(weights.query_norm, weights.key_norm),
            self._joined(weights.output),
            self.norm(weights.mlp_norm),
            self._joined(*filter(None, (weights.gate, weights.up))),
            weights.gate is not None,
            self._joined(weights.down),
        )

    def head_options(self, query_norm: Norm | None, key_norm: Norm | None) -> HeadOptions:
        rope, norms = self.spec.rope, (self.norm(query_norm), self.norm(key_norm))
        if rope is None:
            return HeadOptions(self.spec.head_dim, None, 1.0, *norms)
        frequencies = self._tensor(np.array(rope.frequencies, np.float32))
        return HeadOptions(self.spec.head_dim, frequencies, float(rope.scale), *norms)

    def norm(self, norm: Norm | None) -> DeviceNorm | None:
        if norm is None:
            return None
        weight = self._tensor(norm.weight).float()
        bias = None if norm.bias is None else self._tensor(norm.bias).float()
        return DeviceNorm(weight, bias, self.spec.norm_eps, self.spec.norm == "layer")

    def table(self, matrix: Matrix | None) -> DeviceLinear | None:
        return self._linear([Linear(matrix)]) if matrix else None

    def _joined(self, *linears: Linear) -> list[DeviceLinear]:
        groups = groupby(linears, lambda linear: linear.weight.storage_key(self.quantization))
        return [self._linear(list(group)) for _, group in groups]

    def _linear(self, parts: Sequence[Linear]) -> DeviceLinear:
        first, height = parts[0].weight, sum(part.weight.shape[0] for part in parts)
        form, width = first.loaded_form(self.quantization), first.shape[1]
        weight = (
            self._blank(form, height, width)
            if isinstance(form, QuantLayout)
            else torch.empty(height, width, dtype=self.dtype, device=self.device)
        )
        bias, top = torch.zeros(height, dtype=self.dtype, device=self.device), 0
        for part in parts:
            for rows in part.weight.slabs():
                self._fill(weight, slice(top + rows.start, top + rows.stop), part.weight.read(rows))
            if part.bias is not None:
                bias[top : top + len(part.bias)] = self._tensor(part.bias)
            top += part.weight.shape[0]
        has_bias = any(part.bias is not None for part in parts)
        order = None if first.order is None else self._tensor(first.order)
        return DeviceLinear(weight, bias if has_bias else None, order)

    def _blank(self, layout: QuantLayout, height: int, width: int) -> CodedMatrix:
        def zeros(columns: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.zeros(height, columns, dtype=dtype, device=self.device)

        padded = width + -width % CODED_COLUMNS
        codes = zeros(padded, torch.int8) if layout.bits == 8 else zeros(padded // 2, torch.uint8)
        scales = zeros(padded // layout.group_size, torch.float16)
        offsets = torch.zeros_like(scales) if layout.has_offsets else None
        levels = self._tensor(np.array(layout.levels, np.float32)) if layout.levels else None
        return CodedMatrix(layout, width, codes, scales, offsets, levels)

    def _fill(
        self, weight: torch.Tensor | CodedMatrix, rows: slice, slab: Tensor | QuantizedRows
    ) -> None:
        if not isinstance(slab, QuantizedRows):
            if isinstance(weight, CodedMatrix):
                weight.codes[rows], weight.scales[rows] = _to_int8(self._tensor(slab))
            else:
                weight[rows] = self._tensor(slab)
            return
        assert isinstance(weight, CodedMatrix)
        codes = functional.pad(self._tensor(slab.codes), (0, -weight.width % CODED_COLUMNS))
        if weight.layout.bits == 4:
            codes = codes.to(torch.uint8)
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        weight.codes[rows] = codes
        for target, factors in (weight.scales, slab.scales), (weight.offsets, slab.offsets):
            if target is not None and factors is not None:
                target[rows, : factors.shape[1]] = self._tensor(factors)

    def _tensor(self, array: Tensor | torch.Tensor) -> torch.Tensor:
        return (array if isinstance(array, torch.Tensor) else to_tensor(array)).to(self.device)


def _to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % CODED_COLUMNS))
    groups = padded.view(len(rows), -1, INT8.group_size)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half()
    codes = (groups / scales).nan_to_num(0).round().clamp(-127, 127)
    return codes.to(torch.int8).flatten(1), scales[..., 0]
