"""The argument types that the Triton kernels and their PyTorch fallbacks share.

A kernel can take a named tuple as it is, but in Triton 3.5 only if no field is None.
Rows may be of any float type, and may be columns of a wider tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory, pages_of
from baton.kernels.layout import KvMemory
from baton.kernels.matrices import QuantLayout

CODED_COLUMNS = 128  # Rows of codes are padded to a multiple of this, which every group divides.
NUM_COUNTERS = 1024
FP8_MAX = 448.0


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
    eps: float = 0.0
    norm_weight: torch.Tensor | None = None  # The heads that it covers then get an RMS norm.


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

    # FP8, or words from `pack_bits`. Those have a code of 8 bits as it is, and of any other code
    # the low four bits, counted from the layout's least.
    codes: torch.Tensor
    high_bits: torch.Tensor | None = None  # The rest of a 5-bit or a 6-bit code.
    scales: torch.Tensor | None = None  # [row, group], fp16 like the offsets, but fp32 for FP8.
    offsets: torch.Tensor | None = None
    levels: torch.Tensor | None = None


@dataclass(frozen=True, slots=True)
class DeviceMatrix:
    layout: QuantLayout | None
    width: int
    planes: Planes
    counters: torch.Tensor  # How many splits of each tile have finished. 0 between products.

    @property
    def height(self) -> int:
        return len(self.planes.codes)

    def floats(self, rows: slice | torch.Tensor) -> torch.Tensor:
        layout, (codes, high_bits, scales, offsets, levels) = self.layout, self.planes
        if layout is None or scales is None:
            return codes[rows].float()
        if layout.is_float:
            codes = codes.view(torch.int8)[rows].view(codes.dtype)
        elif layout.bits == 8:
            codes = unpack_bits(codes[rows], 8).to(torch.int8)
        else:
            codes = unpack_bits(codes[rows], 4) + layout.codes.start
        if high_bits is not None:
            codes += unpack_bits(high_bits[rows], layout.bits - 4) << 4
        values = codes.float() if levels is None else levels[codes]
        groups = torch.unflatten(values, 1, (-1, layout.group_size)) * scales[rows][..., None]
        if offsets is not None:
            groups += offsets[rows][..., None]
        return groups.flatten(1)[:, : self.width]


def pack_bits(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack the low `bits` of each number in int32, as a matrix instruction's threads need them.

    Four threads share a row, and take two columns at a time in turn. Those two go in the same
    bits of the two halves of a word, and up to four words of one thread are adjacent.
    """
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=numbers.device)[:, None, None]
    fields = numbers.to(torch.int16) & (2**bits - 1)
    fields = torch.unflatten(fields, 1, (-1, min(bits, 4), len(shifts), 4, 2))
    halves = (fields << shifts).sum(3, dtype=torch.int16)
    return halves.transpose(2, 3).flatten(1).view(torch.int32)


def unpack_bits(words: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 16, bits, dtype=torch.int32, device=words.device)[:, None, None]
    halves = torch.unflatten(words.view(torch.int16), 1, (-1, 4, min(bits, 4), 2)).transpose(2, 3)
    return torch.flatten((halves[:, :, :, None] >> shifts) & (2**bits - 1), 1)


@dataclass(frozen=True, slots=True)
class ExpertStack:
    """The same matrix of several experts, one below the other. They share a layout."""

    matrix: DeviceMatrix
    bias: torch.Tensor | None
    orders: torch.Tensor | None  # [slot, column], for GPTQ's act-order.
    slots: torch.Tensor  # Each expert's place in the stack, or -1 if it is in another.


@dataclass(frozen=True, slots=True)
class DeviceExperts:
    """Each list has a stack for each layout, which is usually one."""

    gates: list[ExpertStack]  # Empty if each expert's gate is in `ups`, above its up.
    ups: list[ExpertStack]
    downs: list[ExpertStack]
    activation: ops.Activation

    @property
    def num_experts(self) -> int:
        return len(self.ups[0].slots)

    @property
    def width(self) -> int:
        return self.ups[0].matrix.width

    @property
    def size(self) -> int:
        return self.downs[0].matrix.width


@dataclass(frozen=True, slots=True)
class ExpertGroups:
    """A pair is a row and one of its chosen experts, numbered `row * num_chosen + choice`."""

    chosen: torch.Tensor  # Each pair's expert.
    tile_rows: int
    pairs: torch.Tensor | None = None  # Sorted by expert. If None, each pair is a tile.
    # For each tile, its expert, its start in `pairs`, and where that expert's pairs end.
    tiles: torch.Tensor | None = None
