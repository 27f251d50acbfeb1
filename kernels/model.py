"""The `Model` protocol that the engine runs, and the `Batch` of one step."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from baton.kernels.dtypes import Floats, Indices
from baton.kernels.layout import Pages
from baton.kernels.sampling import RowSampling

# A step has logits for each chunk's last row, and for at most this many proposals and scored
# prompt tokens. Logits for all of a GPU's step would take gigabytes from the pool.
MAX_EXTRA_LOGIT_ROWS = 512


@dataclass(frozen=True, slots=True)
class StateAccess:
    """Where a chunk reads and saves its sequence's recurrent state.

    A proposal must not advance a saved state, so rows past the last save are written to the log
    instead, if there is one. The next chunk first replays those that were accepted.
    """

    source: Pages  # The state before the replayed rows. It is empty if that is position 0.
    # By rising position: the pages for the state of that many tokens. The last may be `source`.
    saves: Sequence[tuple[int, Pages]]
    log: Pages = ()  # It is read and then written, both from its first row on.
    num_replayed: int = 0  # Logged rows, which end at the chunk's `start`.


@dataclass(slots=True)  # A frozen one would take three times as long to make.
class ScheduledChunk:
    """Consecutive tokens of one sequence, whose earlier tokens are already in its blocks."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    wants_logits: bool  # For the last token.
    wants_all_logits: bool = False
    # The pages of each window block that the chunk reads or writes. They end where `blocks` do.
    window_blocks: Sequence[Pages] = ()
    state: StateAccess | None = None
    adapter: int = 0  # The row that a `Lookup` by adapter reads.
    rotary_positions: Sequence[int] | None = None  # By default, the tokens' places in the cache.
    # Rows of fp32 that replace the embeddings of tokens, by their index in `tokens`.
    embeddings: Mapping[int, bytes] = field(default_factory=dict)
    # Set if the step before is still sampling the chunk's only token: its index among those.
    token_source: int | None = None

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.tokens))

    @property
    def num_logit_rows(self) -> int:
        return len(self.tokens) if self.wants_all_logits else int(self.wants_logits)


class FedTokens(NamedTuple):
    """Rows whose tokens are still on the device. `rows[n]` takes `sampled[sources[n]]`."""

    rows: Indices
    sources: Indices
    sampled: Any  # A tensor of integers.


@dataclass(frozen=True, slots=True)
class Batch:
    """The chunks of a step, packed end to end. Each row is one token."""

    tokens: Indices
    positions: Indices  # In the cache.
    rotary_positions: Indices
    adapters: Indices
    row_starts: Indices  # Each chunk's first row, and then the total. Likewise `block_starts`.
    blocks: Indices
    block_starts: Indices
    logit_rows: Indices
    embeddings: Mapping[int, bytes]  # By row.
    # Set under context parallelism, where `blocks` are only this rank's. Each row then has three
    # numbers, counted over those blocks: the start of its window, the end of what it attends to,
    # and whether this rank stores its KV.
    held: Indices | None = None
    # The same batch with each further table of the layout as its `blocks`. The entries before a
    # chunk's window are other sequences' pages, and may hold any bits.
    window_tables: Sequence["Batch"] = ()
    states: Sequence[StateAccess] = ()  # One for each chunk, if the model has a state.
    fed: FedTokens | None = None

    @classmethod
    def of(cls, chunks: Sequence[ScheduledChunk], sampled: Any = None) -> Self:
        """`sampled` is the tensor that each chunk's `token_source` indexes."""
        tokens, positions, blocks, logit_rows = (array("i") for _ in range(4))
        row_starts, block_starts = [0], [0]
        for chunk in chunks:
            tokens.extend(chunk.tokens)
            positions.extend(chunk.positions)
            blocks.extend(chunk.blocks)
            row_starts.append(end := len(tokens))
            block_starts.append(len(blocks))
            logit_rows.extend(range(end - chunk.num_logit_rows, end))
        rotary_positions, adapters = np.array(positions), np.zeros(len(tokens), np.int32)
        embeddings, fed = dict[int, bytes](), {}
        for chunk, (first, end) in zip(chunks, pairwise(row_starts), strict=True):
            if chunk.token_source is not None:
                fed[first] = chunk.token_source
            if chunk.rotary_positions:
                rotary_positions[first:end] = np.reshape(chunk.rotary_positions, end - first)
            if chunk.adapter:
                adapters[first:end] = chunk.adapter
            if chunk.embeddings:
                embeddings |= {first + n: row for n, row in chunk.embeddings.items()}
        batch = cls(
            tokens=np.asarray(tokens),
            positions=np.asarray(positions),
            rotary_positions=rotary_positions,
            adapters=adapters,
            row_starts=np.array(row_starts, np.int32),
            blocks=np.asarray(blocks),
            block_starts=np.array(block_starts, np.int32),
            logit_rows=np.asarray(logit_rows),
            embeddings=embeddings,
            states=[chunk.state for chunk in chunks if chunk.state],
            fed=FedTokens(_joined([fed]), _joined([fed.values()]), sampled) if fed else None,
        )
        if not (chunks and chunks[0].window_blocks):
            return batch
        tables = np.zeros((len(chunks[0].window_blocks[0]), len(batch.blocks)), np.int32)
        counts = np.array([len(chunk.window_blocks) for chunk in chunks])
        places = np.arange(counts.sum()) + (batch.block_starts[1:] - counts.cumsum()).repeat(counts)
        pages = _joined(chain.from_iterable(chunk.window_blocks for chunk in chunks))
        tables[:, places] = pages.reshape(-1, len(tables)).T
        return replace(batch, window_tables=[replace(batch, blocks=table) for table in tables])

    def for_table(self, table: int) -> "Batch":
        """The batch whose `blocks` are the pages of a layer with this `LayerPlace.table`."""
        return self.window_tables[table - 1] if table else self

    @property
    def has_only_tokens(self) -> bool:
        """Whether no row has an embedding, an adapter or a rotary position of its own."""
        is_rotated_apart = (self.rotary_positions != self.positions).any()
        return not (self.embeddings or self.adapters.any() or is_rotated_apart)

    def embedded(self, width: int) -> tuple[Indices, Floats]:
        """The rows that have embeddings, and those embeddings."""
        numbers = np.frombuffer(bytearray().join(self.embeddings.values()), np.float32)
        return _joined([self.embeddings]), numbers.reshape(len(self.embeddings), width)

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
            window_tables=[
                each.for_context_rank(cp_rank, num_copies, block_size, window)
                for each in self.window_tables
            ],
        )

    def for_logits(self) -> "Batch":
        """The batch of only the rows that want logits. They are the last rows of their chunks."""
        rows = self.logit_rows
        if len(rows) == len(self.tokens):
            return self
        starts, num_blocks = rows.searchsorted(self.row_starts), np.diff(self.block_starts)
        is_kept = starts[1:] > starts[:-1]
        return Batch(
            tokens=self.tokens[rows],
            positions=self.positions[rows],
            rotary_positions=self.rotary_positions[rows],
            adapters=self.adapters[rows],
            row_starts=np.append(0, starts[1:][is_kept]).astype(np.int32),
            blocks=self.blocks[is_kept.repeat(num_blocks)],
            block_starts=np.append(0, num_blocks[is_kept].cumsum()).astype(np.int32),
            logit_rows=np.arange(len(rows), dtype=np.int32),
            embeddings={},  # They are read before any row is dropped.
            held=None if self.held is None else self.held[rows],
            window_tables=[each.for_logits() for each in self.window_tables],
        )


def _joined(parts: Iterable[Iterable[int]]) -> Indices:
    return np.fromiter(chain.from_iterable(parts), np.int32)


class Model(Protocol):
    """A model's weights and KV memory. Only one thread may use it at a time."""

    @property
    def progress(self) -> int:
        """A counter that rises during `forward`. Any thread may read it."""

    def forward(self, batch: Batch) -> Floats:
        """Write the batch's KV, and return the logits of the rows that want them."""

    def sample(self, logits: Floats, params: Sequence[RowSampling]) -> list[int | None]:
        """A token for each row, or None where the logits are not finite."""
