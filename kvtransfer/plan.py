"""Which bytes go where. Transports know nothing of blocks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from baton.kernels.layout import KvLayout
from baton.kernels.split import WHOLE, RankCoords, Split


class ByteRange(NamedTuple):
    source: int  # An offset into the peer's pool.
    target: int  # An offset into ours.
    size: int


class Pair(NamedTuple):
    theirs: int  # The rank that is read.
    ours: int  # The rank that reads.


def plan_copy(
    layout: KvLayout,
    sources: Sequence[int],
    targets: Sequence[int],
    theirs: Split = WHOLE,
    ours: Split = WHOLE,
) -> dict[Pair, list[ByteRange]]:
    """Ranges that copy each source block to its target, with neighbours merged."""
    plan: dict[Pair, list[ByteRange]] = defaultdict(list)
    for source, target in zip(sources, targets, strict=True):
        (there, their_copy), (here, our_copy) = (
            divmod(source, theirs.copies),
            divmod(target, ours.copies),
        )
        for pair, their_size, our_size, piece in _pieces(
            layout, theirs, their_copy, ours, our_copy
        ):
            offsets = there * their_size + piece.source, here * our_size + piece.target
            _extend(plan[pair], ByteRange(*offsets, piece.size))
    return dict(plan)


@lru_cache(256)
def _pieces(
    layout: KvLayout, theirs: Split, their_copy: int, ours: Split, our_copy: int
) -> list[tuple[Pair, int, int, ByteRange]]:
    """Within one block, each with the size of a block on its two ranks."""
    num_layers, num_heads = layout.num_layers, layout.num_kv_heads
    head_bytes = layout.block_bytes // (num_layers * num_heads)
    stages = [n for n in range(theirs.pipeline) for _ in theirs.layers(n, num_layers)]
    pieces: dict[tuple[RankCoords, RankCoords], list[ByteRange]] = defaultdict(list)
    for stage, part in product(range(ours.pipeline), range(ours.tensor)):
        wanted = product(ours.layers(stage, num_layers), ours.heads(part, num_heads))
        for index, (layer, head) in enumerate(wanted):
            holder = RankCoords(stages[layer], their_copy, head * theirs.tensor // num_heads)
            layers, heads = (
                theirs.layers(holder.pp_rank, num_layers),
                theirs.heads(holder.tp_rank, num_heads),
            )
            found = layers.index(layer) * len(heads) + heads.index(head)
            piece = ByteRange(found * head_bytes, index * head_bytes, head_bytes)
            _extend(pieces[holder, RankCoords(stage, our_copy, part)], piece)
    return [
        (
            Pair(theirs.rank(holder), ours.rank(reader)),
            layout.shard(theirs, holder).block_bytes,
            layout.shard(ours, reader).block_bytes,
            piece,
        )
        for (holder, reader), ranges in pieces.items()
        for piece in ranges
    ]


def _extend(ranges: list[ByteRange], piece: ByteRange) -> None:
    last = ranges[-1] if ranges else None
    if last and (last.source + last.size, last.target + last.size) == piece[:2]:
        ranges[-1] = last._replace(size=last.size + piece.size)
    else:
        ranges.append(piece)
