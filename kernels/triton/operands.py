"""The argument types that the Triton kernels and their PyTorch fallbacks share.

A kernel can take a named tuple as it is, but in Triton 3.5 only if no field is None.
Rows may be of any float type, and may be columns of a wider tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory, pages_of
from baton.kernels.layout import KvMemory
from baton.kernels.matrices import QuantLayout

CODED_COLUMNS = 32  # Rows of codes are padded to a multiple of this, which every group divides.


class DeviceNorm(NamedTuple):
    eps: float
    weight: torch.Tensor  # fp32, like the bias.
    bias: torch.Tensor
    is_centered: float  # 0 or 1. Triton would make a constant of an integer 1.


class DeviceRope(NamedTuple):
    frequencies: torch.Tensor
    num_pairs: int
    scale: float


class Term(NamedTuple):
    rows: torch.Tensor  # A second term of one column applies to every column of the first.
    scale: float = 1.0


class RawHeads(NamedTuple):
    """Queries, keys or values, and the norm and then the rotation that they still need."""

    rows: torch.Tensor  # [row, head, head_dim]
    norm: DeviceNorm | None = None
    rope: DeviceRope | None = None


class KvWrite(NamedTuple):
    keys: RawHeads
    values: RawHeads
    pool: torch.Tensor  # One of `layers_of`.


@dataclass(frozen=True, slots=True)
class AttentionWork:
    """One attention op. The results are written to `gathered` and `log_sums`."""

    queries: torch.Tensor  # [row, head, head_dim]
    pool: torch.Tensor
    scale: float
    window: int
    sinks: torch.Tensor | None
    gathered: torch.Tensor  # Shaped like the queries, and contiguous.
    log_sums: torch.Tensor  # [row, head]


class StatePool:
    """The pool as states and logs see it."""

    def __init__(self, memory: DeviceMemory | KvMemory) -> None:
        self.memory, self.floats = memory, pages_of(memory).flatten().view(torch.float32)


@dataclass(frozen=True, slots=True)
class ConvolveWork:
    op: ops.Convolve
    x: torch.Tensor
    taps: torch.Tensor  # fp32, like the bias.
    bias: torch.Tensor | None
    pool: StatePool


@dataclass(frozen=True, slots=True)
class DeltaRuleWork:
    op: ops.DeltaRule
    inputs: Sequence[
        torch.Tensor
    ]  # The rows of `op.inputs`. The first two are in the products' type.
    decay_rates: torch.Tensor  # fp32, like the biases.
    decay_biases: torch.Tensor
    pool: StatePool


class Planes(NamedTuple):
    """The tensors of a matrix. One that is not quantized has its floats as `codes`."""

    # int8, or else the low four bits of each code, counted from the layout's least.
    codes: torch.Tensor
    high_bits: torch.Tensor | None = None  # The rest of a 5-bit or a 6-bit code.
    scales: torch.Tensor | None = None  # [row, group], fp16 like the offsets.
    offsets: torch.Tensor | None = None
    levels: torch.Tensor | None = None


@dataclass(frozen=True, slots=True)
class DeviceMatrix:
    layout: QuantLayout | None
    width: int
    planes: Planes

    @property
    def height(self) -> int:
        return len(self.planes.codes)

    def floats(self, rows: slice | torch.Tensor) -> torch.Tensor:
        layout, (codes, high_bits, scales, offsets, levels) = self.layout, self.planes
        codes = codes[rows]
        if layout is None or scales is None:
            return codes.float()
        if layout.bits < 8:
            codes = unpack_bits(codes, 4) + layout.codes.start
        if high_bits is not None:
            codes += unpack_bits(high_bits[rows], layout.bits - 4) << 4
        values = codes.float() if levels is None else levels[codes]
        groups = torch.unflatten(values, 1, (-1, layout.group_size)) * scales[rows][..., None]
        if offsets is not None:
            groups += offsets[rows][..., None]
        return groups.flatten(1)[:, : self.width]


def pack_bits(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack the low `bits` of each number. Earlier columns go in the lower bits of a byte."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=numbers.device)
    fields = torch.unflatten(numbers.to(torch.uint8) & (2**bits - 1), 1, (-1, len(shifts)))
    return (fields << shifts).sum(-1, dtype=torch.uint8)


def unpack_bits(packed: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=packed.device)
    return torch.flatten((packed[..., None] >> shifts) & (2**bits - 1), 1)


@dataclass(frozen=True, slots=True)
class ExpertStack:
    """The same matrix of several experts, one below the other. They share a layout."""

    matrix: DeviceMatrix
    bias: torch.Tensor | None
    orders: torch.Tensor | None  # [slot, column], for GPTQ's act-order.
    slots: torch.Tensor  # Each expert's place in the stack, or -1 if it is in another.


@dataclass(frozen=True, slots=True)
class ExpertGroups:
    """A pair is a row and one of its chosen experts, numbered `row * num_chosen + choice`."""

    pairs: torch.Tensor  # Sorted by expert.
    starts: torch.Tensor  # Where each expert's pairs begin, and then their total.

    @classmethod
    def of(cls, chosen: torch.Tensor, num_experts: int) -> Self:
        """Every size is known on the host, so this does not wait for the device."""
        experts, pairs = chosen.flatten().int().sort()
        numbers = torch.arange(num_experts + 1, dtype=torch.int32, device=chosen.device)
        return cls(pairs, torch.searchsorted(experts, numbers, out_int32=True))
