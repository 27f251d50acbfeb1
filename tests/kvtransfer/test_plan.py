from itertools import product

from hypothesis import assume, given
from hypothesis import strategies as st

from baton.kernels.layout import KvLayer, KvLayout
from baton.kernels.split import Split
from baton.kvtransfer.plan import ByteRange, plan_copy

LAYOUT = KvLayout.uniform(num_layers=1, num_kv_heads=1, head_dim=1, block_size=1, dtype="float16")
SPLITS = st.builds(Split, st.sampled_from([1, 2, 3, 4, 6]), st.integers(1, 4), st.integers(1, 3))
BLOCKS = st.permutations(range(6))


def test_blocks_that_are_neighbours_on_both_sides_become_one_range():
    assert plan_copy(LAYOUT, [3, 4, 5, 9], [0, 1, 7, 8]) == {
        (0, 0): [ByteRange(12, 0, 8), ByteRange(20, 28, 4), ByteRange(36, 32, 4)]
    }


def pools(layout, split):
    """For each rank, what each byte of its pool is: a block, a layer, a head and a byte of that."""

    def pool(place):
        blocks = range(place.cp_rank, 6, split.copies)
        return [
            (block, layer, head, byte)
            for block, layer in product(blocks, split.layers(place.pp_rank, len(layout.layers)))
            for head in split.heads(place.tp_rank, layout.layers[layer].num_kv_heads)
            for byte in range(4 * layout.layers[layer].head_dim)
        ]

    return [pool(split.coords(rank)) for rank in range(split.num_ranks)]


LAYERS = st.lists(
    st.builds(KvLayer, st.sampled_from([1, 2, 6]), st.integers(1, 2)), min_size=1, max_size=5
)


@given(BLOCKS, BLOCKS, st.integers(0, 6), SPLITS, SPLITS, LAYERS)
def test_each_layer_head_and_position_lands_exactly_once(
    sources, targets, count, theirs, ours, layers
):
    layout = KvLayout(tuple(layers), block_size=1, dtype="float16")
    assume(layout.can_split(theirs) and layout.can_split(ours))
    held, meant = pools(layout, theirs), pools(layout, ours)
    assert {byte for pool in meant for byte in pool} == set(pools(layout, Split())[0])

    landed = [[[] for _ in pool] for pool in meant]
    for (sender, reader), ranges in plan_copy(
        layout, sources[:count], targets[:count], theirs, ours
    ).items():
        for piece, at in ((each, n) for each in ranges for n in range(each.size)):
            landed[reader][piece.target + at].append(held[sender][piece.source + at])
    source_of = dict(zip(targets[:count], sources, strict=False))
    assert landed == [
        [[(source_of[block], *rest)] if block in source_of else [] for block, *rest in pool]
        for pool in meant
    ]
