"""`DeviceKernels`: what a step launches. `torch_fallbacks.py` has a twin of each, by its name."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import torch

from baton.kernels.triton import recurrence, rowwise, torch_fallbacks
from baton.kernels.triton.attention import paged
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.operands import AttentionWork
from baton.kernels.triton.products import experts, matmul

# These fallbacks read indices on the host, which a CUDA graph cannot do.
_ON_HOST = "prepare_heads", "attend", "convolve", "apply_delta_rule", "apply_experts"


@dataclass(frozen=True, slots=True)
class DeviceKernels:
    add_and_normalize: Callable[..., list[torch.Tensor]] = rowwise.add_and_normalize
    activate: Callable[..., torch.Tensor] = rowwise.activate
    prepare_heads: Callable[..., list[torch.Tensor]] = rowwise.prepare_heads
    attend: Callable[[AttentionWork, BatchMetadata], None] = paged.attend
    convolve: Callable[..., torch.Tensor] = recurrence.convolve
    apply_delta_rule: Callable[..., torch.Tensor] = recurrence.apply_delta_rule
    multiply: Callable[..., torch.Tensor] = matmul.multiply
    route: Callable[..., list[torch.Tensor]] = experts.route
    apply_experts: Callable[..., torch.Tensor] = experts.apply_experts
    warnings: tuple[str, ...] = ()  # One for each kernel that fell back.

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.name != "warnings"]

    @classmethod
    def fallbacks(cls) -> Self:
        return cls(*(getattr(torch_fallbacks, name) for name in cls.names()))

    @property
    def can_be_captured(self) -> bool:
        return all(getattr(self, name) is not getattr(torch_fallbacks, name) for name in _ON_HOST)
