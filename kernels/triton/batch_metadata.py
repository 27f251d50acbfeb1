"""The index arrays that the kernels read. They are built on the host and uploaded together."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch

from baton.kernels.device_memory import upload
from baton.kernels.dtypes import Indices
from baton.kernels.model import Batch


@dataclass(frozen=True, slots=True)
class BatchMetadata:
    """A padding row attends to nothing, and writes no KV."""

    buffer: torch.Tensor  # The other fields are views of this.
    tokens: torch.Tensor
    positions: torch.Tensor
    begins: torch.Tensor  # The first position that each row attends to, in sliding-window layers.
    ends: torch.Tensor
    writes: torch.Tensor  # 1 if this rank stores the row's KV.
    tables: torch.Tensor  # Where each row's blocks begin in `blocks`.
    decode_tiles: torch.Tensor  # [tile, (first row, number of rows)], for chunks of one token.
    prefill_tiles: torch.Tensor  # The same for longer chunks, cut into tiles.
    blocks: torch.Tensor

    @classmethod
    def of(
        cls, batch: Batch, window: int, tile_rows: int, device: torch.device, padded_rows: int = 0
    ) -> Self:
        """With `padded_rows`, the buffer is laid out as for `blank(padded_rows, ...)`."""
        num_rows, counts = len(batch.tokens), np.diff(batch.row_starts)
        tables = batch.block_starts[:-1].repeat(counts)
        columns = batch.tokens, batch.positions, *batch.attention_ranges(window), tables
        num_padding = max(padded_rows - num_rows, 0)
        padding = np.zeros(num_padding, np.int32)

        singles = batch.row_starts[:-1][counts == 1]
        longer = zip(batch.row_starts[:-1][counts > 1], counts[counts > 1], strict=True)
        tiles = [
            (first + done, min(tile_rows, count - done))
            for first, count in longer
            for done in range(0, count, tile_rows)
        ]
        sections = [
            *(np.concatenate([column, padding]) for column in columns),
            _single_row_tiles(np.concatenate([singles, np.arange(num_padding) + num_rows])),
            np.array(tiles[::-1], np.int32).ravel(),  # Later tiles attend to more, so go first.
            batch.blocks,
        ]
        buffer, (*views, decode, prefill, blocks) = _pack(sections, device)
        own = (view[:num_rows] for view in views)
        return cls(buffer, *own, decode.view(-1, 2)[: len(singles)], prefill.view(-1, 2), blocks)  # type: ignore[call-arg]

    @classmethod
    def blank(cls, num_rows: int, num_blocks: int, device: torch.device) -> Self:
        """A decode step of nothing but padding, with room for `num_blocks` in its tables."""
        zeros = [np.zeros(size, np.int32) for size in (*[num_rows] * 6, 0, num_blocks)]
        sections = [*zeros[:6], _single_row_tiles(np.arange(num_rows)), *zeros[6:]]
        buffer, (*views, decode, prefill, blocks) = _pack(sections, device)
        return cls(buffer, *views, decode.view(-1, 2), prefill.view(-1, 2), blocks)  # type: ignore[call-arg]


def _single_row_tiles(rows: np.ndarray) -> Indices:
    return np.stack([rows, np.ones_like(rows)], axis=1).astype(np.int32).ravel()


def _pack(sections: list[Indices], device: torch.device) -> tuple[torch.Tensor, list[torch.Tensor]]:
    # Each starts on 16 bytes, since Triton compiles a kernel anew for another alignment.
    *starts, size = accumulate((-(-len(each) // 4) * 4 for each in sections), initial=0)
    places = [slice(at, at + len(each)) for at, each in zip(starts, sections, strict=True)]
    packed = np.zeros(size, np.int32)
    for place, section in zip(places, sections, strict=True):
        packed[place] = section
    buffer = upload(packed, device)
    return buffer, [buffer[place] for place in places]
