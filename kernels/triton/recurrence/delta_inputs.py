"""The rows that the delta rule takes, as its kernels load them."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from baton.kernels.triton.operands import DeltaRuleWork
from baton.kernels.triton.rowwise import sigmoid


class DeltaInputs(NamedTuple):
    q: torch.Tensor
    q_stride: int
    k: torch.Tensor
    k_stride: int
    v: torch.Tensor  # In a kernel, `values` would name the tuple's own attribute.
    v_stride: int
    decays: torch.Tensor
    decay_stride: int
    strengths: torch.Tensor
    strength_stride: int
    rates: torch.Tensor
    biases: torch.Tensor

    @classmethod
    def of(cls, work: DeltaRuleWork) -> Self:
        parts = (part for rows in work.inputs for part in (rows, rows.stride(0)))
        return cls._make((*parts, work.decay_rates, work.decay_biases))


@triton.jit
def load_head(x, stride, rows, is_row, head, dims, DIM: tl.constexpr):
    return tl.load(x + rows * stride + head * DIM + dims, is_row & (dims < DIM), 0.0)


@triton.jit
def load_gates(x, rows, is_row, head):
    """The logarithm of the share of the state that a row keeps, and the strength of its update."""
    decay = tl.load(x.decays + rows * x.decay_stride + head, is_row, 0.0).to(tl.float32)
    strength = tl.load(x.strengths + rows * x.strength_stride + head, is_row, 0.0).to(tl.float32)
    decay += tl.load(x.biases + head)
    small = tl.exp(-tl.abs(decay))
    # Adding 1 would round away the slow decays, which decide how long a head remembers.
    log1p = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return -tl.load(x.rates + head) * (tl.maximum(decay, 0.0) + log1p), sigmoid(strength)
