"""Uploads weights to a GPU a slab at a time, so that the host never holds a whole matrix."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from baton.kernels import ops
from baton.kernels.device_memory import to_tensor
from baton.kernels.dtypes import Quantization, Tensor
from baton.kernels.matrices import INT8, Linear, Matrix, QuantizedRows, QuantLayout, Windows
from baton.kernels.program import Program
from baton.kernels.triton.operands import (
    CODED_COLUMNS,
    NUM_COUNTERS,
    DeviceExperts,
    DeviceMatrix,
    DeviceNorm,
    DeviceRope,
    ExpertStack,
    Planes,
    pack_bits,
)

_NUM_READERS = 6  # Reading, decoding and copying a slab all release the GIL.


@dataclass(frozen=True, slots=True)
class DeviceLinear:
    """Matrices of one input, one below the other."""

    matrix: DeviceMatrix
    bias: torch.Tensor | None
    order: torch.Tensor | None
    heights: list[int]
    dtype: torch.dtype  # Of its inputs and outputs.


def product_type(
    program: Program, quantization: Quantization | None, device: torch.device
) -> torch.dtype:
    """The dtype of most weights. Quantized ones expand to bfloat16, or float16 before sm_80.

    A program that may overflow float16 gets bfloat16 in its place, or float32 before sm_80.
    """
    sizes: Counter[str | None] = Counter()
    for op in program.ops:
        # Quantized files often keep their tables as floats, and a small model is mostly those.
        if not isinstance(op, ops.Lookup) and program.output not in op.outputs:
            for matrix in op.matrices():
                form = matrix.loaded_form(quantization)
                sizes[form if isinstance(form, str) else None] += matrix.shape[0] * matrix.shape[1]
    is_gpu = device.type == "cuda"
    has_bfloat16 = is_gpu and torch.cuda.get_device_capability(device)[0] >= 8
    wide = "bfloat16" if has_bfloat16 else "float32"
    expanded = "float16" if is_gpu and not has_bfloat16 else wide
    name = max(sizes, key=sizes.__getitem__, default=None) or expanded
    if name == "float16" and _may_overflow_float16(program):
        name = wide
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _may_overflow_float16(program: Program) -> bool:
    """Whether a result is normalized before it is added to the residual.

    Training then leaves the result's size free, and in Gemma 3 it grows beyond 65,504.
    """
    normed = {op.out for op in program.ops if isinstance(op, ops.Norm)}
    sums = (op for op in program.ops if isinstance(op, ops.Elementwise) and op.kind == "add")
    return any(op.y in normed for op in sums)


@dataclass(frozen=True, slots=True)
class Loader:
    """Float matrices are converted to `dtype`, except that sensitive ones become fp32."""

    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | None = None
    _loaded: dict[tuple[Matrix, ...], DeviceMatrix] = field(default_factory=dict)
    _sources: dict[int, tuple[Tensor, torch.Tensor]] = field(default_factory=dict)  # By their id.

    def floats(self, array: Tensor) -> torch.Tensor:
        return self._tensor(array).float()

    def vector(self, array: Tensor | None) -> torch.Tensor | None:
        return None if array is None else self.floats(array)

    def norm(self, op: ops.Norm) -> DeviceNorm:
        weight = self._tensor(np.ones(op.size) if op.weight is None else op.weight)
        bias = self._tensor(np.zeros(op.size) if op.bias is None else op.bias)
        return DeviceNorm(float(op.eps), weight.float(), bias.float(), float(op.is_centered))

    def rope(self, table: ops.RopeTable) -> DeviceRope:
        frequencies = self._tensor(np.array(table.frequencies, np.float32))
        return DeviceRope(frequencies, len(frequencies), float(table.scale))

    def linears(self, linears: Sequence[Linear]) -> list[DeviceLinear]:
        """Neighbours that are stored alike are fused."""
        fused = []
        for _, group in groupby(linears, self._fusion_key):
            parts = list(group)
            first, heights = parts[0].weight, [part.weight.shape[0] for part in parts]
            dtype = self._dtype_of(first)
            order = None if first.order is None else self._tensor(first.order)
            matrix = self.matrix(*(part.weight for part in parts))
            fused.append(DeviceLinear(matrix, self._bias(parts, dtype), order, heights, dtype))
        return fused

    def experts(self, op: ops.Experts) -> DeviceExperts:
        gates, ups, downs = zip(*((e.gate, e.up, e.down) for e in op.experts), strict=True)
        if [*map(self._fusion_key, gates)] == [*map(self._fusion_key, ups)]:
            firsts = list[ExpertStack](), self.stacks([*zip(gates, ups, strict=True)])
        else:
            firsts = self.stacks([*zip(gates)]), self.stacks([*zip(ups)])
        return DeviceExperts(*firsts, self.stacks([*zip(downs)]), op.activation)

    def stacks(self, experts: Sequence[Sequence[Linear]]) -> list[ExpertStack]:
        """A stack for each layout, which is usually one. An expert's own matrices are fused."""
        members = defaultdict(list)
        for number, (first, *_) in enumerate(experts):
            members[self.layout_of(first.weight), first.weight.order is not None].append(number)
        stacks = []
        for (_, has_order), numbers in members.items():
            slots = np.full(len(experts), -1, np.int32)
            slots[numbers] = range(len(numbers))
            parts = [part for number in numbers for part in experts[number]]
            matrix = self._upload([part.weight for part in parts], self.dtype)
            orders = [experts[number][0].weight.order for number in numbers]
            stacked = self._tensor(np.array(orders, np.int32)) if has_order else None
            bias = self._bias(parts, self.dtype)
            stacks.append(ExpertStack(matrix, bias, stacked, self._tensor(slots)))
        return stacks

    def matrix(self, *parts: Matrix) -> DeviceMatrix:
        """A matrix that several ops use, such as a tied head, is uploaded once."""
        if parts not in self._loaded:
            self._loaded[parts] = self._upload(parts, self._dtype_of(parts[0]))
        return self._loaded[parts]

    def layout_of(self, matrix: Matrix) -> QuantLayout | None:
        form = matrix.loaded_form(self.quantization)
        return form if isinstance(form, QuantLayout) else None

    def _dtype_of(self, matrix: Matrix) -> torch.dtype:
        return torch.float32 if matrix.is_sensitive else self.dtype

    def _fusion_key(self, linear: Linear) -> object:
        matrix = linear.weight
        order = None if matrix.order is None else matrix.order.tobytes()
        return self.layout_of(matrix), self._dtype_of(matrix), order

    def _bias(self, parts: Sequence[Linear], dtype: torch.dtype) -> torch.Tensor | None:
        if all(part.bias is None for part in parts):
            return None
        each = [np.zeros(p.weight.shape[0]) if p.bias is None else p.bias for p in parts]
        return self._tensor(np.concatenate([bias.astype(np.float32) for bias in each])).to(dtype)

    def _upload(self, parts: Sequence[Matrix], dtype: torch.dtype) -> DeviceMatrix:
        *tops, height = accumulate((part.shape[0] for part in parts), initial=0)
        matrix = self.blank(self.layout_of(parts[0]), height, parts[0].shape[1], dtype)

        def fill(top: int, part: Matrix, rows: slice) -> None:
            slab = self._gather(part.windows, rows) if part.windows else part.read(rows)
            self._fill(matrix, slice(top + rows.start, top + rows.stop), slab)

        filling = list[Future[None]]()
        with ThreadPoolExecutor(_NUM_READERS, "upload") as readers:
            for top, part in zip(tops, parts, strict=True):
                if part.windows:  # Dummy weights are made on the device.
                    for rows in part.slabs(scale=16):
                        fill(top, part, rows)
                    continue
                own = [readers.submit(fill, top, part, rows) for rows in part.slabs()]
                filling += own
                if len(own) > 1:  # Some formats keep one matrix at a time between its slabs.
                    wait(own)
        for each in filling:
            each.result()
        return matrix

    def _gather(self, windows: Windows, rows: slice) -> Any:
        if (key := id(windows.source)) not in self._sources:
            self._sources[key] = windows.source, self._tensor(windows.source)
        every_window = self._sources[key][1].unfold(0, windows.width, 1)
        found = every_window[self._tensor(windows.starts[rows])]
        return windows.as_slab(found, partial(torch.full, device=self.device))

    def blank(
        self, layout: QuantLayout | None, height: int, width: int, dtype: torch.dtype
    ) -> DeviceMatrix:
        def zeros(columns: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(height, columns, dtype=dtype, device=self.device)

        padded = width + -width % CODED_COLUMNS
        if layout is None:
            planes = Planes(zeros(width, dtype))
        elif layout.is_float:
            scales = zeros(padded // layout.group_size, torch.float32)
            planes = Planes(zeros(padded, torch.float8_e4m3fn), scales=scales)
        else:
            codes = zeros(padded // (4 if layout.bits == 8 else 8))
            high_bits = zeros(padded * (layout.bits - 4) // 32) if 4 < layout.bits < 8 else None
            scales = zeros(padded // layout.group_size, torch.float16)
            offsets = torch.zeros_like(scales) if layout.has_offsets else None
            levels = self._tensor(np.array(layout.levels, np.float32)) if layout.levels else None
            planes = Planes(codes, high_bits, scales, offsets, levels)
        counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=self.device)
        return DeviceMatrix(layout, width, planes, counters)

    def _fill(self, matrix: DeviceMatrix, rows: slice, slab: Tensor | QuantizedRows) -> None:
        planes = matrix.planes
        if not isinstance(slab, QuantizedRows):
            if planes.scales is None:
                planes.codes[rows] = self._tensor(slab)
            else:
                planes.codes[rows], planes.scales[rows] = _to_int8(self._tensor(slab))
            return
        layout = slab.layout
        codes = functional.pad(self._tensor(slab.codes), (0, -matrix.width % CODED_COLUMNS))
        if layout.is_float:
            planes.codes.view(torch.int8)[rows] = codes
        elif layout.bits == 8:
            planes.codes[rows] = pack_bits(codes, 8)
        else:
            unsigned = codes - layout.codes.start
            planes.codes[rows] = pack_bits(unsigned, 4)
            if planes.high_bits is not None:
                planes.high_bits[rows] = pack_bits(unsigned >> 4, layout.bits - 4)
        for target, factors in (planes.scales, slab.scales), (planes.offsets, slab.offsets):
            if target is not None and factors is not None:
                target[rows, : factors.shape[1]] = self._tensor(factors)

    def _tensor(self, array: Tensor | torch.Tensor) -> torch.Tensor:
        return (array if isinstance(array, torch.Tensor) else to_tensor(array)).to(self.device)


def _to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % CODED_COLUMNS))
    groups = padded.view(len(rows), -1, INT8.group_size)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half()
    codes = (groups / scales).nan_to_num(0).round().clamp(-127, 127)
    return pack_bits(codes.flatten(1), 8), scales[..., 0]
