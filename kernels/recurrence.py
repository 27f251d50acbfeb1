"""The PyTorch reference of the ops that have a state, which lives in a pool's pages."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch.nn import functional

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory, pages_of
from baton.kernels.layout import KvMemory, Pages
from baton.kernels.model import Batch, StateAccess

# Takes a state and one row as a log holds it, both as [head, number]. Returns the next state, and
# the row's result.
_Advance = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class StateCache:
    def __init__(self, memory: DeviceMemory | KvMemory) -> None:
        self._layout, self._pages = memory.layout, pages_of(memory)

    def convolve(
        self, op: ops.Convolve, x: torch.Tensor, taps: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        """The sums, before the bias and the activation."""
        num_heads, _, dim = op.state_shape
        by_head = taps.view(-1, num_heads, dim).transpose(0, 1).flatten(1)

        def advance(state: torch.Tensor, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            seen = torch.cat([state, row], dim=1)
            return seen[:, dim:], (seen * by_head).view(num_heads, -1, dim).sum(1)

        rows = x.reshape(len(x), num_heads, dim)
        return torch.stack([sums.flatten() for sums in self._scan(op, rows, advance, batch)])

    def apply_delta_rule(
        self,
        op: ops.DeltaRule,
        inputs: Sequence[torch.Tensor],
        decay_rates: torch.Tensor,
        decay_biases: torch.Tensor,
        batch: Batch,
    ) -> torch.Tensor:
        """`inputs` are the rows of `op.inputs`."""
        queries, keys, values, decays, strengths = (
            torch.unflatten(rows, 1, (each.num_heads, each.head_dim))
            for each, rows in zip(op.inputs, inputs, strict=True)
        )
        group, dims = op.values.num_heads // op.keys.num_heads, (keys.shape[2], values.shape[2])
        queries, keys = (each.repeat_interleave(group, dim=1) for each in (queries, keys))
        kept = (-decay_rates[:, None] * functional.softplus(decays + decay_biases[:, None])).exp()

        def advance(state: torch.Tensor, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            key, value, share, strength = torch.split(row[:, None], [*dims, 1, 1], dim=2)
            matrix = torch.unflatten(state, 1, dims) * share
            matrix += key.transpose(1, 2) * (strength * (value - key @ matrix))
            return matrix.flatten(1), matrix

        rows = torch.cat([keys, values, kept, strengths.sigmoid()], dim=2)
        pairs = zip(queries, self._scan(op, rows, advance, batch), strict=True)
        return torch.stack([(query[:, None] @ matrix).flatten() for query, matrix in pairs])

    def _scan(
        self, op: ops.Recurrence, rows: torch.Tensor, advance: _Advance, batch: Batch
    ) -> Iterator[torch.Tensor]:
        """Advance each chunk's state row by row, and yield each row's result."""
        layout, (num_heads, head_size, log_size) = self._layout, op.state_shape
        in_state = layout.state_offsets[op.layer] + torch.arange(num_heads * head_size)
        in_row = layout.log_offsets[op.layer] + torch.arange(num_heads * log_size).view(
            num_heads, -1
        )

        def logged(access: StateAccess, count: int) -> tuple[torch.Tensor, torch.Tensor]:
            starts = torch.arange(count)[:, None, None] * layout.log_offsets[-1]
            return self._locate(access.log, starts + in_row)

        floats = self._pages.view(torch.float32)
        for access, (first, end) in zip(batch.states, pairwise(batch.row_starts), strict=True):
            state = rows.new_zeros(num_heads, head_size)
            if access.source:
                state = floats[self._locate(access.source, in_state)].view_as(state)
            saves, start = dict(access.saves), int(batch.positions[first])
            own = torch.cat([floats[logged(access, access.num_replayed)], rows[first:end]])
            if access.log:
                unsaved = rows[first + access.saves[-1][0] - start : end]
                floats[logged(access, len(unsaved))] = unsaved
            for length, row in enumerate(own, start - access.num_replayed + 1):
                state, result = advance(state, row)
                if length in saves:
                    floats[self._locate(saves[length], in_state)] = state.flatten()
                if length > start:
                    yield result

    def _locate(self, pages: Pages, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The page of each of these numbers, and its place there."""
        size = self._layout.block_bytes // 4
        return torch.tensor(pages, dtype=torch.long)[numbers // size], numbers % size
