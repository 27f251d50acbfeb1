"""The `Model` protocol that all kernels implement, its `Batch`, and the forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from baton.kernels.sampling import RowSampling
from baton.kernels.spec import Floats, Indices, ModelSpec

Hidden = TypeVar("Hidden")


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """Consecutive tokens of one sequence, whose earlier tokens are already in its blocks."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    wants_logits: bool  # For the last token.
    wants_all_logits: bool = False

    @property
    def num_logit_rows(self) -> int:
        return len(self.tokens) if self.wants_all_logits else int(self.wants_logits)


@dataclass(frozen=True, slots=True)
class Batch:
    """The chunks of a step, packed end to end. Each row is one token."""

    tokens: Indices
    positions: Indices
    row_starts: Indices  # Each chunk's first row, and then the total. Likewise `block_starts`.
    blocks: Indices
    block_starts: Indices
    logit_rows: Indices
    # Set under context parallelism, where `blocks` are only this rank's. Each row then has three
    # numbers, counted over those blocks: the start of its window, the end of what it attends to,
    # and whether this rank stores its KV.
    held: Indices | None = None

    @classmethod
    def of(cls, chunks: Sequence[ScheduledChunk]) -> Self:
        row_starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        ends = zip(chunks, row_starts[1:], strict=True)
        arrays = (
            chain.from_iterable(chunk.tokens for chunk in chunks),
            chain.from_iterable(range(s.start, s.start + len(s.tokens)) for s in chunks),
            row_starts,
            chain.from_iterable(chunk.blocks for chunk in chunks),
            accumulate((len(chunk.blocks) for chunk in chunks), initial=0),
            chain.from_iterable(range(end - chunk.num_logit_rows, end) for chunk, end in ends),
        )
        return cls(*(np.fromiter(array, np.int32) for array in arrays))

    def attention_ranges(self, window: int) -> tuple[Indices, Indices, Indices]:
        """The three numbers of `held` for each row, with or without context parallelism."""
        if self.held is not None:
            return self.held[:, 0], self.held[:, 1], self.held[:, 2]
        ends = self.positions + 1
        return np.maximum(ends - window, 0), ends, np.ones_like(ends)

    def for_context_rank(
        self, cp_rank: int, num_copies: int, block_size: int, window: int
    ) -> "Batch":
        """The batch as one context-parallel rank sees it. `Split` says which blocks it has."""
        is_own = self.blocks % num_copies == cp_rank
        num_before = np.concatenate([[0], is_own.cumsum()])
        first = self.block_starts[:-1].repeat(np.diff(self.row_starts))

        def local_positions(positions: Indices) -> tuple[Indices, Indices]:
            """How many of this rank's positions precede each one, and whether it is this rank's."""
            block, slot = first + positions // block_size, positions % block_size
            whole = (num_before[block] - num_before[first]) * block_size
            return whole + slot * is_own[block], is_own[block]

        begins, _ = local_positions(
            np.maximum(self.positions + 1 - window, 0) if window else 0 * first
        )
        before, is_written = local_positions(self.positions)
        return replace(
            self,
            blocks=self.blocks[is_own] // num_copies,
            block_starts=num_before[self.block_starts].astype(np.int32),
            held=np.stack([begins, before + is_written, is_written], axis=1).astype(np.int32),
        )

    def for_logits(self) -> "Batch":
        """A batch of only the tokens whose logits are wanted, each as its own chunk."""
        chunks = []
        indices = self.row_starts.searchsorted(self.logit_rows, "right")
        for index, row in zip(indices, self.logit_rows, strict=True):
            blocks = self.blocks[self.block_starts[index - 1] : self.block_starts[index]]
            chunks.append(
                ScheduledChunk([self.tokens[row]], self.positions[row], blocks.tolist(), True)
            )
        return Batch.of(chunks)


class Model(Protocol[Hidden]):
    """A model's weights and KV memory. Only one thread may use it at a time."""

    spec: ModelSpec

    @property
    def num_stages_run(self) -> int:
        """A counter that rises during `run`. Any thread may read it."""

    def embed(self, batch: Batch) -> Hidden:
        """Look up the embeddings. A later pipeline stage has none, and returns zeros."""

    def residual(self, hidden: Hidden) -> Any:
        """The residual stream, as an array or tensor that collectives modify in place."""

    def attended(self, hidden: Hidden) -> tuple[Any, Any]:
        """Attention's output, [row, head, head_dim], and log-sum-exp, [row, head].

        For context parallelism. The log-sum-exp is -inf where this rank had nothing to attend to.
        """

    def run(self, batch: Batch, hidden: Hidden, stages: range) -> None:
        """Update `hidden` and the batch's blocks in place.

        A batch's stages may be split over several calls, in order, with no other batch between.
        """

    def select(self, hidden: Hidden, rows: Indices) -> Hidden:
        """Copy some rows of `hidden`. Call only between layers."""

    def logits(self, hidden: Hidden) -> Floats:
        """Apply the final norm and the head. A GPU model returns `TensorLogits`."""

    def sample(self, logits: Floats, params: Sequence[RowSampling]) -> list[int | None]:
        """A token for each row, or None where the logits are not finite."""


def forward(model: Model[Hidden], batch: Batch) -> Floats:
    """Write the batch's KV, and return the logits of the rows that want them."""
    spec, hidden = model.spec, model.embed(batch)
    if len(batch.logit_rows) == len(batch.tokens):
        model.run(batch, hidden, spec.all_stages)
        return model.logits(hidden)
    # After its KV is written, the last layer matters only for logits. So only those rows finish it.
    model.run(batch, hidden, spec.kv_stages)
    if len(batch.logit_rows) == 0:
        return np.empty((0, spec.vocab_size), np.float32)
    hidden = model.select(hidden, batch.logit_rows)
    model.run(batch.for_logits(), hidden, spec.last_layer)
    return model.logits(hidden)
