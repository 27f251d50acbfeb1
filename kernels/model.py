"""The contract of the arithmetic: a flat, ragged batch goes through a range of stages."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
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
    wants_logits: bool  # Those of the last token.
    wants_all_logits: bool = False

    @property
    def num_logit_rows(self) -> int:
        return len(self.tokens) if self.wants_all_logits else int(self.wants_logits)


@dataclass(frozen=True, slots=True)
class Batch:
    """Spans laid end to end. A row is a token."""

    tokens: Indices
    positions: Indices
    row_starts: Indices  # One more than there are spans, like `block_starts`.
    blocks: Indices
    block_starts: Indices
    logit_rows: Indices
    # Set when `blocks` are only some of each sequence's. Places then count through those alone,
    # and each row has three: where its window begins, where its view ends, and whether the last
    # place in view is its own.
    held: Indices | None = None

    @classmethod
    def of(cls, chunks: Sequence[ScheduledChunk]) -> Self:
        row_starts = [0, *accumulate(len(span.tokens) for span in chunks)]
        ends = zip(chunks, row_starts[1:], strict=True)
        arrays = (
            chain.from_iterable(span.tokens for span in chunks),
            chain.from_iterable(range(s.start, s.start + len(s.tokens)) for s in chunks),
            row_starts,
            chain.from_iterable(span.blocks for span in chunks),
            accumulate((len(span.blocks) for span in chunks), initial=0),
            chain.from_iterable(range(end - span.num_logit_rows, end) for span, end in ends),
        )
        return cls(*(np.fromiter(array, np.int32) for array in arrays))

    def to_bytes(self) -> list[bytes]:
        return [getattr(self, each.name).tobytes() for each in fields(self)[:-1]]

    @classmethod
    def from_bytes(cls, arrays: Sequence[bytes]) -> Self:
        return cls(*(np.frombuffer(bytearray(array), np.int32) for array in arrays))

    def held_by(self, copy: int, num_copies: int, block_size: int, window: int) -> "Batch":
        """As one of several copies of a model sees it. `Split` says which blocks each has."""
        is_own = self.blocks % num_copies == copy
        num_before = np.concatenate([[0], is_own.cumsum()])
        first = self.block_starts[:-1].repeat(np.diff(self.row_starts))

        def places(positions: Indices) -> tuple[Indices, Indices]:
            """How many own places come before each, and whether it is one."""
            block, slot = first + positions // block_size, positions % block_size
            whole = (num_before[block] - num_before[first]) * block_size
            return whole + slot * is_own[block], is_own[block]

        begins, _ = places(np.maximum(self.positions + 1 - window, 0) if window else 0 * first)
        before, is_written = places(self.positions)
        return replace(
            self,
            blocks=self.blocks[is_own] // num_copies,
            block_starts=num_before[self.block_starts].astype(np.int32),
            held=np.stack([begins, before + is_written, is_written], axis=1).astype(np.int32),
        )

    def for_logits(self) -> "Batch":
        """The tokens whose logits are wanted, each as a span."""
        chunks = []
        for index, row in zip(
            self.row_starts.searchsorted(self.logit_rows, "right"), self.logit_rows, strict=True
        ):
            blocks = self.blocks[self.block_starts[index - 1] : self.block_starts[index]]
            chunks.append(
                ScheduledChunk([self.tokens[row]], self.positions[row], blocks.tolist(), True)
            )
        return Batch.of(chunks)


class Model(Protocol[Hidden]):
    """Weights, and the KV memory that they fill. One thread uses a model at a time."""

    spec: ModelSpec

    @property
    def num_stages_run(self) -> int:
        """It rises within a call to `run`, and any thread may read it."""

    def embed(self, batch: Batch) -> Hidden:
        """Zeros, if the model has no embedding."""

    def residual(self, hidden: Hidden) -> Any:
        """Its rows themselves, as an array or a tensor, for ranks to exchange between stages."""

    def attended(self, hidden: Hidden) -> tuple[Any, Any]:
        """The same after attention over `held` blocks: [row, head, head_dim], and [row, head].

        The second is the log of the sum of e^score. Where nothing was in view, it is -inf.
        """

    def run(self, batch: Batch, hidden: Hidden, stages: range) -> None:
        """Update `hidden` and the batch's blocks in place.

        A batch's stages may be split over several calls, in order, with no other batch between.
        """

    def select(self, hidden: Hidden, rows: Indices) -> Hidden:
        """A copy of some rows, between two layers."""

    def logits(self, hidden: Hidden) -> Floats:
        """A model on a device gives `DeviceLogits` in the array's place, and takes them back."""

    def sample(self, logits: Floats, choices: Sequence[RowSampling]) -> list[int | None]:
        """A token for each row, or None where the logits are not finite."""


def forward(model: Model[Hidden], batch: Batch) -> Floats:
    """Fill the batch's blocks, and return the logits of the spans that want them."""
    spec, hidden = model.spec, model.embed(batch)
    if len(batch.logit_rows) == len(batch.tokens):
        model.run(batch, hidden, spec.all_stages)
        return model.logits(hidden)
    # Most of the last layer serves only the logits, so only their rows go through all of it.
    model.run(batch, hidden, spec.kv_stages)
    if len(batch.logit_rows) == 0:
        return np.empty((0, spec.vocab_size), np.float32)
    hidden = model.select(hidden, batch.logit_rows)
    model.run(batch.for_logits(), hidden, spec.last_layer)
    return model.logits(hidden)
