from hypothesis import given
from hypothesis import strategies as st

from baton.kernels.layout import KvLayout
from baton.kvtransfer.plan import ByteRange, plan_copy

LAYOUT = KvLayout(num_layers=1, num_kv_heads=1, head_dim=1, block_size=1, dtype="float16")


def test_blocks_that_are_neighbours_on_both_sides_become_one_range():
    assert plan_copy(LAYOUT, [3, 4, 5, 9], [0, 1, 7, 8]) == [
        ByteRange(12, 0, 8),
        ByteRange(20, 28, 4),
        ByteRange(36, 32, 4),
    ]


@given(st.permutations(range(6)), st.permutations(range(6)), st.integers(0, 6))
def test_each_byte_is_copied_once_to_its_place(sources, targets, count):
    ranges = plan_copy(LAYOUT, sources[:count], targets[:count])
    copied = [(r.source + at, r.target + at) for r in ranges for at in range(r.size)]
    pairs = zip(sources[:count], targets[:count], strict=True)
    assert copied == [
        (4 * source + at, 4 * target + at) for source, target in pairs for at in range(4)
    ]
