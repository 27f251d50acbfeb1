"""The contract of the arithmetic: a flat, ragged batch goes through a range of stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.kernels.spec import Floats, ModelSpec

Indices = NDArray[np.int32]
Hidden = TypeVar("Hidden")


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, whose earlier tokens are already in its blocks."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    wants_logits: bool  # Those of the last token.


@dataclass(frozen=True, slots=True)
class Batch:
    """Spans laid end to end. A row is a token."""

    tokens: Indices
    positions: Indices
    row_starts: Indices  # One more than there are spans, like `block_starts`.
    blocks: Indices
    block_starts: Indices
    logit_rows: Indices

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        row_starts = [0, *accumulate(len(span.tokens) for span in spans)]
        ends = zip(spans, row_starts[1:], strict=True)
        fields = (
            chain.from_iterable(span.tokens for span in spans),
            chain.from_iterable(range(s.start, s.start + len(s.tokens)) for s in spans),
            row_starts,
            chain.from_iterable(span.blocks for span in spans),
            accumulate((len(span.blocks) for span in spans), initial=0),
            (end - 1 for span, end in ends if span.wants_logits),
        )
        return cls(*(np.fromiter(field, np.int32) for field in fields))


class Model(Protocol[Hidden]):
    """Weights, and the KV memory that they fill. One thread uses a model at a time."""

    spec: ModelSpec

    def embed(self, batch: Batch) -> Hidden: ...

    def run(self, batch: Batch, hidden: Hidden, stages: range) -> None:
        """Update `hidden` and the batch's blocks in place.

        A batch's stages may be split over several calls, in order, with no other batch between.
        """

    def logits(self, hidden: Hidden, rows: Indices) -> Floats: ...


def forward(model: Model[Hidden], batch: Batch) -> Floats:
    """Fill the batch's blocks, and return the logits of the spans that want them."""
    hidden = model.embed(batch)
    if len(batch.logit_rows) == 0:
        model.run(batch, hidden, model.spec.kv_stages)
        return np.empty((0, model.spec.vocab_size), np.float32)
    model.run(batch, hidden, model.spec.all_stages)
    return model.logits(hidden, batch.logit_rows)
