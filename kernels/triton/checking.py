"""Tests each kernel at start-up. One that fails to compile or to match falls back to PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from baton.kernels.dtypes import ModelSpec, Rope
from baton.kernels.matrices import INT4, LINEAR_LAYOUTS, int4_levels
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.random_weights import random_matrix
from baton.kernels.triton import attention, products, rowwise, torch_fallbacks
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.dots import IS_INTERPRETED
from baton.kernels.triton.loading import Loader, Multiply
from baton.kernels.triton.operands import Attention
from baton.kernels.weights import Norm

# Absolute and relative, for values of about 1.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# No width here fills a tile.
_SPEC = ModelSpec(1, 8, 72, 100, 6, 2, 22, 1e-5, Rope(tuple(0.5**i for i in range(11)), 1.1))
_CHUNKS = (
    ScheduledChunk([0] * 23, 50, [5, 0, 3, 1, 4], False),
    ScheduledChunk([0], 130, range(6, 15), False),
    ScheduledChunk([0], 0, [2], False),
)
_LAYOUTS = *LINEAR_LAYOUTS, int4_levels(tuple((n / 8 - 1) ** 3 for n in range(16)))


@dataclass(frozen=True, slots=True)
class DeviceKernels:
    normalize: Callable[..., torch.Tensor] = rowwise.normalize
    activate: Callable[..., torch.Tensor] = rowwise.activate
    write_kv: Callable[..., torch.Tensor] = rowwise.write_kv
    prefill: Callable[[Attention, BatchMetadata], None] = attention.prefill
    decode: Callable[[Attention, BatchMetadata], None] = attention.decode
    multiply: Multiply = products.multiply
    warnings: tuple[str, ...] = ()  # One for each kernel that fell back.

    @property
    def can_be_captured(self) -> bool:
        """These two fallbacks read metadata on the host, which a CUDA graph cannot do."""
        on_host = torch_fallbacks.write_kv, torch_fallbacks.decode
        return self.write_kv not in on_host and self.decode not in on_host


def check_kernels(
    kernels: DeviceKernels, device: torch.device, dtype: torch.dtype
) -> DeviceKernels:
    """Try each kernel with inputs and KV of `dtype`, and replace those that fail."""
    if device.type == "cpu" and not IS_INTERPRETED:
        raise RuntimeError("on a CPU, Triton's kernels need TRITON_INTERPRET=1 set at start")
    for name, (title, trial) in _TRIALS.items():
        fallback = getattr(torch_fallbacks, name)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            expected = list(trial(fallback, _Inputs(device, dtype)))
            fault = _fault(trial(getattr(kernels, name), _Inputs(device, dtype)), expected, dtype)
        if fault:
            warning = f"Triton's {title} {fault}, so PyTorch computes it, more slowly"
            kernels = replace(kernels, **{name: fallback}, warnings=(*kernels.warnings, warning))
    return kernels


def _fault(
    results: Iterator[torch.Tensor], expected: list[torch.Tensor], dtype: torch.dtype
) -> str | None:
    try:
        for actual, wanted in zip(results, expected, strict=True):
            if not torch.allclose(actual, wanted, _TOLERANCES[dtype], _TOLERANCES[dtype]):
                error = (actual - wanted).nan_to_num(0).abs().max()
                return f"does not match the reference (off by {error:.2g})"
    except Exception as error:  # A compiler for an unusual card may raise anything.
        summary = str(error).strip().rpartition("\n")[2][:200]
        return f"does not run ({type(error).__name__}: {summary})"
    return None


class _Inputs:
    """Seeded inputs, so that a kernel and its fallback get the same ones."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.rng, self.dtype = np.random.default_rng(0), dtype
        self.loader = Loader(_SPEC, device, dtype)
        tile_rows = attention.prefill_tile_rows(3, _SPEC.head_dim, dtype)
        self.metadata = BatchMetadata.of(Batch.of(_CHUNKS), 40, tile_rows, device)
        self.num_rows = len(self.metadata.tokens)
        self.pool = self.normal(15, 2, 2, 2, _SPEC.head_dim * 16)[:, 1]

    def normal(self, *shape: int) -> torch.Tensor:
        values = torch.from_numpy(self.rng.standard_normal(shape, np.float32))
        return values.to(self.loader.device, self.dtype)

    def norm(self, width: int, has_bias: bool) -> Norm:
        weight, bias = self.rng.uniform(0.5, 1.5, (2, width)).astype(np.float32)
        return Norm(weight, bias if has_bias else None)


def _try_norm(normalize: Any, inputs: _Inputs) -> Iterator[torch.Tensor]:
    for is_centered in False, True:
        norm = inputs.loader.norm(inputs.norm(72, is_centered))
        assert norm
        residual, update = inputs.normal(9, 72).float() + 1, inputs.normal(9, 72)
        norm = replace(norm, is_centered=is_centered)
        yield normalize(residual, None if is_centered else update, norm, inputs.dtype)
        yield residual


def _try_activation(activate: Any, inputs: _Inputs) -> Iterator[torch.Tensor]:
    for kind in "silu", "relu", "gelu_tanh":
        yield activate(inputs.normal(9, 100), kind, kind == "silu")


def _try_write_kv(write_kv: Any, inputs: _Inputs) -> Iterator[torch.Tensor]:
    options = inputs.loader.head_options(inputs.norm(22, False), inputs.norm(22, False))
    yield write_kv(inputs.normal(inputs.num_rows, 10 * 22), options, inputs.pool, inputs.metadata)
    yield inputs.pool


def _try_attention(attend: Any, inputs: _Inputs) -> Iterator[torch.Tensor]:
    for has_window in False, True:
        queries = inputs.normal(inputs.num_rows, 6, 22)
        log_sums = queries.new_zeros(inputs.num_rows, 6, dtype=torch.float32)
        work = Attention(queries, inputs.pool, has_window, torch.zeros_like(queries), log_sums)
        attend(work, inputs.metadata)
        yield from (work.gathered, work.log_sums)


def _try_product(multiply: Any, inputs: _Inputs) -> Iterator[torch.Tensor]:
    for layout, num_rows in (*((layout, 3) for layout in _LAYOUTS), (INT4, 35)):
        linear = inputs.loader.table(random_matrix(inputs.rng, (37, 140), layout))
        assert linear
        yield multiply(inputs.normal(num_rows, 140), linear.weight, inputs.normal(37))


_TRIALS: dict[str, tuple[str, Callable[[Any, _Inputs], Iterator[torch.Tensor]]]] = {
    "normalize": ("norm", _try_norm),
    "activate": ("activation", _try_activation),
    "write_kv": ("RoPE and KV write", _try_write_kv),
    "prefill": ("prefill attention", _try_attention),
    "decode": ("decode attention", _try_attention),
    "multiply": ("quantized product", _try_product),
}
