"""Divides a step's attention among programs, by the lengths of its contexts.

A tile is a few rows of one chunk. If its context is long beside the others, it is cut into splits,
whose results are merged afterwards. Few sequences thus fill a card, and one long context does not
hold up a batch of short ones.
"""

from typing import NamedTuple

import numpy as np

from baton.kernels.dtypes import Indices

MAX_SHORT_ROWS = 32  # A chunk up to this size, such as a reply with proposals, gets narrow tiles.
MAX_SPLITS = 64


class Tiling(NamedTuple):
    """How the layers of one shape cut the short chunks, or the long ones."""

    is_long: bool
    tile_rows: int
    window: int
    num_wanted: int  # The splits that would fill the card.
    least_split: int  # In positions. A shorter one would not pay for its merge.

    def most_splits(self, num_rows: int, is_decode: bool) -> int:
        """For any step of so many rows. With `is_decode`, each is a chunk of its own."""
        if not self.is_long:
            return num_rows + self.num_wanted
        if is_decode or num_rows <= MAX_SHORT_ROWS:
            return 0
        return num_rows // self.tile_rows + num_rows // (MAX_SHORT_ROWS + 1) + self.num_wanted

    def most_merges(self, num_rows: int, is_decode: bool) -> int:
        return min(self.most_splits(num_rows, is_decode) and num_rows, self.num_wanted)


class Split(NamedTuple):
    """One program's work for each KV head. The entry of a merge is that of its first split."""

    first_row: int
    num_rows: int  # 0 in an entry that only pads the list.
    number: int
    num_splits: int
    slot: int  # Where its result waits for the merge, if the tile has several splits.


def cut_into_tiles(firsts: Indices, counts: Indices, size: int) -> tuple[Indices, Indices]:
    """The first row and the number of rows of each tile of these chunks."""
    chunks, numbers = _numbered(-(-counts // size))
    return firsts[chunks] + numbers * size, np.minimum(counts[chunks] - numbers * size, size)


def plan_attention(
    tiling: Tiling, firsts: Indices, counts: Indices, ends: Indices
) -> tuple[Indices, Indices]:
    """The splits, longest first, and the merges. `ends` has the size of each row's context."""
    is_own = (counts > MAX_SHORT_ROWS) == tiling.is_long
    if not is_own.any():
        return (np.empty((0, len(Split._fields)), np.int32),) * 2
    firsts, counts = cut_into_tiles(firsts[is_own], counts[is_own], tiling.tile_rows)
    lengths = ends[firsts + counts - 1]
    if tiling.window:
        lengths = np.minimum(lengths, tiling.window + counts)
    size = max(-(-int(lengths.sum()) // tiling.num_wanted), tiling.least_split)
    num_splits = np.minimum(np.maximum((lengths + size // 2) // size, 1), MAX_SPLITS)
    order = np.argsort(-lengths / num_splits, kind="stable").astype(np.int32)
    tiles, numbers = _numbered(num_splits[order])
    tiles = order[tiles]
    is_merged = num_splits[tiles] > 1
    fields = firsts[tiles], counts[tiles], numbers, num_splits[tiles], is_merged.cumsum() - 1
    splits = np.array(fields, np.int32).T
    return splits, splits[is_merged & (numbers == 0)]


def _numbered(counts: Indices) -> tuple[Indices, Indices]:
    """For each part of items with these many parts: its item, and its number within that."""
    items = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return items, np.arange(len(items), dtype=np.int32) - (counts.cumsum() - counts)[items]
