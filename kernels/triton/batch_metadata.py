"""The index arrays that the kernels read. They are built on the host and uploaded together."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from baton.kernels.device_memory import upload
from baton.kernels.dtypes import Indices
from baton.kernels.layout import Pages
from baton.kernels.model import Batch, StateAccess
from baton.kernels.triton.attention.plan import Tiling, cut_into_tiles, plan_attention

LONG_CHUNK_ROWS = 32  # From this size on, the delta rule takes a chunk as matrix products.
LONG_TILE_ROWS = 64
_NO_ACCESS = StateAccess((), ())
_NO_ROWS = Batch.of([])


class ChunkState(NamedTuple):
    """A chunk's `StateAccess`, as the kernels read it. Its lists are given by place in `blocks`."""

    first_row: int
    num_rows: int
    source: int  # Negative if the state starts as zero.
    log: int
    num_replayed: int
    num_logged: int  # The chunk's last rows.
    # Pairs: how many of the chunk's rows the state includes, and its pages. The count is negative
    # for a state among the replayed rows.
    saves: int
    num_saves: int


class StepShape(NamedTuple):
    """The sizes that a step is padded to. Steps of one shape have each list in the same place."""

    num_rows: int
    num_chunks: int  # Each row of padding counts as one.
    is_decode: bool  # Whether each chunk is one row, and none is logged.


@dataclass(frozen=True, slots=True)
class BatchMetadata:
    """A padding row attends to nothing, writes no KV, and neither reads nor saves a state.

    A list may end in entries of no rows, on which a kernel does nothing.
    """

    batch: Batch
    buffer: torch.Tensor  # The other tensors are views of this.
    tokens: torch.Tensor
    positions: torch.Tensor
    rotary_positions: torch.Tensor
    adapters: torch.Tensor
    chunks: torch.Tensor  # The number of each row's chunk.
    begins: torch.Tensor  # The first position that each row attends to, in sliding-window layers.
    ends: torch.Tensor
    writes: torch.Tensor  # 1 if this rank stores the row's KV.
    tables: torch.Tensor  # Where each row's blocks begin in `blocks`.
    attention: dict[Tiling, tuple[torch.Tensor, torch.Tensor]]  # From `plan_attention`.
    # For models with a state: [tile, (first row, number of rows)], for the chunks of one row.
    single_tiles: torch.Tensor
    row_tiles: dict[int, torch.Tensor]  # The same for longer chunks, by the rows in a tile.
    states: torch.Tensor  # [chunk, field of `ChunkState`]
    long_states: torch.Tensor  # The same, for only the chunks of at least `LONG_CHUNK_ROWS`.
    long_tiles: torch.Tensor  # Those chunks, cut into tiles of `LONG_TILE_ROWS`.
    writes_logs: bool
    blocks: torch.Tensor  # All block tables, and then the lists that `states` point to.
    window_tables: Sequence["BatchMetadata"] = ()

    def for_table(self, table: int) -> "BatchMetadata":
        """Like `Batch.for_table`."""
        return self.window_tables[table - 1] if table else self


@dataclass(frozen=True, slots=True)
class MetadataBuilder:
    device: torch.device
    window: int = 0
    tilings: Collection[Tiling] = ()
    tile_rows: Collection[int] = ()  # The keys of `row_tiles`.
    num_tables: int = 1
    has_state: bool = False

    def build(
        self, batch: Batch, shape: StepShape | None = None, room: torch.Tensor | None = None
    ) -> BatchMetadata:
        """With `room`, that tensor becomes the buffer."""
        num_rows, counts = len(batch.tokens), np.diff(batch.row_starts)
        num_padding = shape.num_rows - num_rows if shape else 0
        all_counts = np.append(counts, np.ones(num_padding, np.int32))
        firsts = all_counts.cumsum() - all_counts

        columns = [batch.tokens, batch.positions, batch.rotary_positions, batch.adapters]
        columns.append(np.arange(len(all_counts), dtype=np.int32).repeat(all_counts))
        blocks: list[Indices] = []
        for own in map(batch.for_table, range(self.num_tables)):
            tables = own.block_starts[:-1].repeat(counts) + sum(map(len, blocks))
            columns += *own.attention_ranges(self.window), tables
            blocks.append(own.blocks)
        sections = [_Section(column, num_rows + num_padding) for column in columns]

        ends = np.append(columns[6], np.zeros(num_padding, np.int32))
        for tiling in self.tilings:
            splits, merges = plan_attention(tiling, firsts, all_counts, ends)
            limits = shape and (shape.num_rows, shape.is_decode)
            sections.append(_Section(splits, limits and tiling.most_splits(*limits)))
            sections.append(_Section(merges, limits and tiling.most_merges(*limits)))
        sections += self._tiles(firsts, all_counts, shape)
        lists = _Lists(sum(map(len, blocks)))
        states = lists.add_states(batch, num_padding) if self.has_state else []
        records = np.array(states, np.int32).reshape(-1, len(ChunkState._fields))
        sections.append(_Section(records, shape.num_chunks if shape and self.has_state else None))
        sections += self._long_chunks(records, shape)
        blocks.append(np.array(lists.numbers, np.int32))

        buffer, views, pages = _pack(sections, blocks, self.device, room)
        by_row, rest = views[: len(columns)], iter(views[len(columns) :])
        metadata = BatchMetadata(  # type: ignore[misc]
            batch,
            buffer,
            *by_row[:9],  # type: ignore[arg-type]
            attention={tiling: (next(rest), next(rest)) for tiling in self.tilings},
            single_tiles=next(rest),
            row_tiles={size: next(rest) for size in self.tile_rows},
            states=next(rest),
            long_states=next(rest),
            long_tiles=next(rest),
            writes_logs=not shape.is_decode if shape else writes_logs(batch),
            blocks=pages,
        )
        further = (by_row[at : at + 4] for at in range(9, len(by_row), 4))
        window_tables = [
            replace(metadata, begins=begins, ends=ends, writes=writes, tables=tables)
            for begins, ends, writes, tables in further
        ]
        return replace(metadata, window_tables=window_tables) if window_tables else metadata

    def blank(self, shape: StepShape, room: torch.Tensor | None = None) -> BatchMetadata:
        """A step of nothing but padding."""
        batch = replace(_NO_ROWS, window_tables=[_NO_ROWS] * (self.num_tables - 1))
        return self.build(batch, shape, room)

    def _tiles(self, firsts: Indices, counts: Indices, shape: StepShape | None) -> list["_Section"]:
        if not self.has_state:
            return [_Section(np.empty((0, 2), np.int32))] * (1 + len(self.tile_rows))
        is_single = counts == 1
        singles = np.stack([firsts[is_single], counts[is_single]], axis=1)
        sections = [_Section(singles, shape and shape.num_chunks)]
        for size in self.tile_rows:
            tiles = np.stack(cut_into_tiles(firsts[~is_single], counts[~is_single], size), axis=1)
            most = shape and min(shape.num_rows // 2, shape.num_rows // size + shape.num_chunks)
            sections.append(_Section(tiles, 0 if shape and shape.is_decode else most))
        return sections

    def _long_chunks(self, states: Indices, shape: StepShape | None) -> list["_Section"]:
        if not self.has_state or (shape and shape.is_decode):
            return [_Section(states[:0])] * 2
        own = states[states[:, 1] >= LONG_CHUNK_ROWS]
        tiles = np.stack(cut_into_tiles(own[:, 0], own[:, 1], LONG_TILE_ROWS), axis=1)
        most = shape and shape.num_rows // LONG_CHUNK_ROWS
        return [_Section(own, most), _Section(tiles, most)]


def writes_logs(batch: Batch) -> bool:
    """Whether some chunk goes on past its last saved state, and has a log for those rows."""
    lasts = batch.positions[batch.row_starts[1:] - 1].tolist() if batch.states else []
    pairs = zip(batch.states, lasts, strict=True)
    return any(access.log and access.saves[-1][0] <= last for access, last in pairs)


class _Lists:
    """Lays the lists of `ChunkState`s end to end, from `start` on."""

    def __init__(self, start: int) -> None:
        self._start = start
        self.numbers: list[int] = []

    def add_states(self, batch: Batch, num_padding: int) -> list[ChunkState]:
        firsts, counts = batch.row_starts[:-1], np.diff(batch.row_starts).tolist()
        starts, num_rows = batch.positions[firsts].tolist(), len(batch.tokens)
        chunks = zip(batch.states, firsts.tolist(), counts, starts, strict=True)
        padding = ((_NO_ACCESS, num_rows + n, 1, 0) for n in range(num_padding))
        return [self._add_state(*chunk) for chunk in (*chunks, *padding)]

    def _add_state(self, access: StateAccess, first: int, count: int, start: int) -> ChunkState:
        source = self._add(access.source) if access.source else -1
        saves: list[int] = []
        for length, pages in access.saves:
            saves += length - start, source if pages == access.source else self._add(pages)
        num_logged = start + count - access.saves[-1][0] if access.log else 0
        log = self._add(access.log), access.num_replayed, num_logged
        return ChunkState(first, count, source, *log, self._add(saves), len(access.saves))

    def _add(self, numbers: Pages) -> int:
        place = self._start + len(self.numbers)
        self.numbers += numbers
        return place


class _Section(NamedTuple):
    entries: np.ndarray
    length: int | None = (
        None  # If set, zeros fill it up. Only a blank step has more entries than this.
    )


def _pack(
    sections: Sequence[_Section],
    blocks: Sequence[Indices],
    device: torch.device,
    room: torch.Tensor | None,
) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]:
    """The buffer, each section in it, and the `blocks`, which run to its end."""
    shapes = [(len(a) if length is None else length, *a.shape[1:]) for a, length in sections]
    # Each starts on 16 bytes, since Triton compiles a kernel anew for another alignment.
    *starts, end = accumulate((-(-math.prod(shape) // 4) * 4 for shape in shapes), initial=0)
    packed = np.zeros(end + sum(map(len, blocks)), np.int32)
    for start, (entries, length) in zip(starts, sections, strict=True):
        numbers = entries[:length].ravel()
        packed[start : start + len(numbers)] = numbers
    np.concatenate(blocks, out=packed[end:])
    buffer = upload(packed, device)
    if room is not None:
        room[: len(buffer)], buffer = buffer, room
    views = [
        buffer.as_strided(shape, (*shape[1:], 1), start)
        for start, shape in zip(starts, shapes, strict=True)
    ]
    return buffer, views, buffer[end:]
