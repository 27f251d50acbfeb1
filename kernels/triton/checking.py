"""Tests the kernels at start-up. One that fails to compile or to match falls back to PyTorch.

The model itself runs a few trial steps, on its own weights, so exactly the kernels that it will
launch are compiled and tested. In each step, the first op of each kind also runs on the fallbacks.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory, layers_of, pages_of
from baton.kernels.kv_cache import LayerCache
from baton.kernels.layout import KvLayout
from baton.kernels.matrices import FP8, Matrix
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.pages import PageCounts, PrivateCache
from baton.kernels.triton import fusion, torch_fallbacks
from baton.kernels.triton.device_kernels import DeviceKernels
from baton.kernels.triton.dots import IS_INTERPRETED
from baton.kernels.triton.launches import Frame, Launch
from baton.kernels.triton.products import tiles

# For the difference of two rows, as a share of their length.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.int8: 5e-2}
# Two correct kernels may round a number to neighbouring FP8 codes, which are up to an eighth apart.
# In a trained model, that one number can be most of its row.
_FP8_TOLERANCE = 0.15
# The rows of each step's chunks.
_STEPS = [(1,), (3, 35)] if IS_INTERPRETED else [(1,), (1, 3), (1, 23), (35, 3), (75, 1), (1, 600)]
_CONTEXT = 70 if IS_INTERPRETED else 1100  # That of a step's first chunk. Attention splits it.
_NUM_PROPOSALS = 2
_COMPARED_AT_ONCE = 1 << 22  # All logits of a trial would take gigabytes as doubles.


class TrialPool:
    """A small pool of random KV and states, and steps that resume from them."""

    def __init__(self, layout: KvLayout, device: torch.device, max_model_len: int) -> None:
        self._layout, self._max_len = layout, max_model_len
        self._counts = counts = PageCounts.of(layout)
        self._num_own = -(-max(map(max, _STEPS)) // layout.block_size) + 2  # Blocks of a chunk.
        self._num_kv = 2 * self._num_own * (1 + counts.window_block)
        self._per_state = counts.state + _NUM_PROPOSALS * counts.log_row
        self.memory = DeviceMemory(layout, self._num_kv + 2 * self._per_state, device)
        seeded = torch.Generator(device).manual_seed(0)
        self._states = pages_of(self.memory)[self._num_kv :].flatten().view(torch.float32)
        self._states.normal_(std=1 / 8, generator=seeded)
        self._caches, size = [], layout.block_size
        for number, layer in enumerate(layers_of(self.memory)):
            # Layers of different tables overlap, so each has only its table's pages.
            own = layer[layout.places[number].table : self._num_kv : 1 + counts.window_block]
            self._caches.append(cache := LayerCache(own, layout.layers[number].head_dim, False))
            places = torch.arange(len(own) * size, device=device)
            rows = torch.randn(
                2, len(places), *layout.layers[number], generator=seeded, device=device
            )
            cache.write(places // size, places % size, rows[0], rows[1])

    def batches(self, vocab_size: int) -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        for counts in _STEPS:
            tokens = (rng.integers(vocab_size, size=min(n, self._max_len)) for n in counts)
            yield Batch.of([self._chunk(n, each.tolist()) for n, each in enumerate(tokens)])

    def written_by(self, op: ops.Op) -> list[torch.Tensor]:
        """A copy of the part of the pool that an op may write."""
        if isinstance(op, ops.Recurrence):
            return [self._states.view(-1, self._layout.block_bytes // 4).clone()]
        if not (isinstance(op, fusion.PrepareHeads) and op.kv):
            return []
        blocks = torch.arange(2 * self._num_own, device=self._states.device)
        return [*self._caches[op.layer].read(blocks, len(blocks) * self._layout.block_size)]

    def _chunk(self, number: int, tokens: list[int]) -> ScheduledChunk:
        counts, size = self._counts, self._layout.block_size
        start = 0 if number else min(_CONTEXT, self._max_len - len(tokens))
        first = self._num_kv + number * self._per_state
        state, log = (
            range(first, first + counts.state),
            range(first + counts.state, first + self._per_state),
        )
        # The context repeats a few blocks, and those that the chunk writes follow.
        num_past, stride = start // size, 1 + counts.window_block
        num_spare = self._num_own - (start % size + len(tokens) + size - 1) // size
        blocks = [n % num_spare for n in range(num_past)] + [*range(num_spare, self._num_own)]
        pages = [(number * self._num_own + n) * stride + k for n in blocks for k in range(stride)]
        chunk = PrivateCache(counts, size, [*state, *pages]).chunk(
            tokens, start, True, len(tokens) < 100
        )
        if len(tokens) != 1 + _NUM_PROPOSALS:
            return chunk
        access = chunk.state and replace(
            chunk.state, saves=[(start + 1, list(state))], log=list(log)
        )
        return replace(chunk, state=access)


class KernelCheck:
    """Runs launches in the model's place. `kernels` loses each one that fails."""

    def __init__(self, kernels: DeviceKernels, pool: TrialPool, dtype: torch.dtype) -> None:
        self.kernels, self._pool = kernels, pool
        kv_dtype = getattr(torch, pool.memory.layout.dtype)
        self._tolerance = max(_TOLERANCES[dtype], _TOLERANCES[kv_dtype])
        self._kinds: dict[ops.Op, Hashable] = {}
        self._seen: set[Hashable] = set()

    def run(self, op: ops.Op, launch: Launch, frame: Frame) -> Sequence[torch.Tensor]:
        if op not in self._kinds:
            self._kinds[op] = _outline(op)
        inputs = tuple((frame.values[x].dtype, *frame.values[x].stride()) for x in op.inputs)
        kind = self._kinds[op], inputs, frame.metadata.batch.row_starts.tobytes()
        if kind not in self._seen:
            self._seen.add(kind)
            self._check(op, launch, frame)
        if (self._kinds[op], inputs) not in self._seen and not IS_INTERPRETED:
            self._seen.add((self._kinds[op], inputs))
            for num_rows in _sizes_for_every_tile(op):
                values = {x: _repeated(frame.values[x], num_rows) for x in op.inputs}
                self._check(op, launch, replace(frame, values=values))
        return launch(replace(frame, kernels=self.kernels))

    def _check(self, op: ops.Op, launch: Launch, frame: Frame) -> None:
        memory, used = self._pool.memory.tensor, dict[str, None]()

        def trial(kernels: DeviceKernels) -> list[torch.Tensor]:
            before = memory.clone()
            try:
                return [*launch(replace(frame, kernels=kernels)), *self._pool.written_by(op)]
            finally:
                memory.copy_(before)

        def noting(name: str, *arguments: Any, **options: Any) -> Any:
            used[name] = None
            return getattr(torch_fallbacks, name)(*arguments, **options)

        noted: dict[str, Any] = {name: partial(noting, name) for name in DeviceKernels.names()}
        expected = trial(DeviceKernels(**noted))
        has_fp8 = any(matrix.form == FP8 for matrix in op.matrices())
        tolerance = _FP8_TOLERANCE if has_fp8 else self._tolerance
        for name in used:  # Each runs among the others' fallbacks, so that the fault is its own.
            alone = replace(DeviceKernels.fallbacks(), **{name: getattr(self.kernels, name)})
            if fault := _fault(partial(trial, alone), expected, tolerance):
                warning = f"the Triton kernel {name} {fault}, so PyTorch computes it, more slowly"
                changes = {name: getattr(torch_fallbacks, name)}
                self.kernels = replace(
                    self.kernels, **changes, warnings=(*self.kernels.warnings, warning)
                )


def _fault(
    trial: Callable[[], list[torch.Tensor]], expected: list[torch.Tensor], tolerance: float
) -> str | None:
    try:
        gap = max(map(_relative_error, trial(), expected))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler for an unusual card may raise anything.
        summary = str(error).strip().rpartition("\n")[2][:200]
        return f"does not run ({type(error).__name__}: {summary})"
    return f"does not match the reference (off by {gap:.1%})" if gap > tolerance else None


def _sizes_for_every_tile(op: ops.Op) -> list[int]:
    """Products choose their tiles by a step's size, and each tile is compiled separately."""
    if isinstance(op, ops.Experts):
        return tiles.sizes_for_experts(len(op.experts), op.chosen.width)
    return tiles.sizes_for_products() if isinstance(op, fusion.Matmul) else []


def _repeated(rows: torch.Tensor, count: int) -> torch.Tensor:
    copy = rows.new_empty_strided((count, rows.shape[1]), rows.stride())
    return copy.copy_(rows[torch.arange(count, device=rows.device) % len(rows)])


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """That of the worst row. A row that is shorter than most is measured against the average."""
    actual, expected = actual.flatten(1), expected.flatten(1)
    step, norms = max(_COMPARED_AT_ONCE // expected.shape[1], 1), []
    for found, wanted in zip(torch.split(actual, step), torch.split(expected, step), strict=True):
        both = torch.stack([found.double() - wanted, wanted.double()])
        norms.append(torch.where(wanted.isfinite(), both, 0).norm(dim=2))
    gaps, lengths = torch.cat(norms, dim=1)
    return float((gaps / lengths.clamp(min=float(lengths.mean()) + 1e-30)).nan_to_num(1).max())


def _outline(item: Any) -> Hashable:
    """What decides the kernels of an op: its sizes and types, but not its layer or its numbers."""
    if isinstance(item, ops.Value):
        return item.width, item.head_dim
    if isinstance(item, Matrix):
        return item.shape, item.form, item.order is None, item.is_sensitive
    if isinstance(item, np.ndarray | torch.Tensor):
        return tuple(item.shape)
    if is_dataclass(item):
        names = (field.name for field in fields(item) if field.name != "layer")
        return type(item).__name__, _outline(tuple(getattr(item, name) for name in names))
    if isinstance(item, tuple):
        return tuple(map(_outline, item))
    return None if isinstance(item, float) else item
