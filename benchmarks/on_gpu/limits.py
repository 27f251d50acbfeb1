"""What a card can do at best, and the least work that a model's steps need."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch.nn import functional

from baton.kernels import ops
from baton.kernels.dtypes import Quantization
from baton.kernels.layout import KvLayout
from baton.kernels.program import Program
from on_gpu.models import Sizes

_REPEATS = 20


@dataclass(frozen=True, slots=True)
class Ceilings:
    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls, sizes: Sizes) -> Self:
        device, side = "cuda" if torch.cuda.is_available() else "cpu", sizes.matrix_side
        source = torch.randn(sizes.streamed_bytes // 4, device=device)
        copy_s = _seconds(partial(torch.empty_like(source).copy_, source))
        square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
        product_s = _seconds(partial(functional.linear, square, square))
        return cls(source.nbytes / min(_seconds(source.sum), copy_s / 2), 2 * side**3 / product_s)


@dataclass(frozen=True, slots=True)
class Work:
    """Counts only what is really read or computed, so the embedding table is left out."""

    program: Program
    layout: KvLayout
    quantization: Quantization | None

    def prefill_flops(self, num_tokens: int) -> float:
        """The causal half of attention, and of the last layer only Q, K and V."""
        terms = 0.0
        for op in self.program.ops[: self.program.first_logit_op]:
            if isinstance(op, ops.Attention):
                terms += num_tokens * op.queries.width
            terms += self._share_used(op, 1) * sum(math.prod(each.shape) for each in op.matrices())
        return 2 * terms * num_tokens

    def decode_bytes(self, num_streams: int, context: float) -> float:
        """A recurrent state is both read and written."""
        weight_bytes = sum(
            self._share_used(op, num_streams) * matrix.num_bytes(self.quantization)
            for op in self.program.ops
            for matrix in op.matrices()
        )
        state_bytes = 4 * self.layout.state_offsets[-1]
        return weight_bytes + num_streams * (context * self.layout.token_bytes + 2 * state_bytes)

    def _share_used(self, op: ops.Op, num_tokens: int) -> float:
        """Of an op's weights. Each token is taken to choose its experts at random."""
        if isinstance(op, ops.Experts):
            return 1 - (1 - self.program.expert_share) ** num_tokens
        return float(not isinstance(op, ops.Lookup))


def _seconds(work: Callable[[], object]) -> float:
    synchronize: Callable[[], None] = (
        torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    )
    work()
    synchronize()
    began_s = time.perf_counter()
    for _ in range(_REPEATS):
        work()
    synchronize()
    return (time.perf_counter() - began_s) / _REPEATS
