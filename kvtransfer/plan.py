"""Which bytes go where. Transports know nothing of blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from baton.kernels.layout import KvLayout


class ByteRange(NamedTuple):
    source: int  # An offset into the peer's pool.
    target: int  # An offset into ours.
    size: int


def plan_copy(layout: KvLayout, sources: Sequence[int], targets: Sequence[int]) -> list[ByteRange]:
    """Ranges that copy each source block to its target, with neighbours merged."""
    size = layout.block_bytes
    ranges: list[ByteRange] = []
    for source, target in zip(sources, targets, strict=True):
        piece = ByteRange(source * size, target * size, size)
        if ranges and _continues(ranges[-1], piece):
            ranges[-1] = ranges[-1]._replace(size=ranges[-1].size + size)
        else:
            ranges.append(piece)
    return ranges


def _continues(first: ByteRange, second: ByteRange) -> bool:
    return (first.source + first.size, first.target + first.size) == (second.source, second.target)
