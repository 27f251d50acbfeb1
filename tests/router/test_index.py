from hypothesis import given
from hypothesis import strategies as st

from baton.router.index import KvIndex

HASHES = [bytes([n]) for n in range(9)]


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.none() | st.integers(0, 9)), max_size=25))
def test_overlaps_follow_prefixes_as_they_grow_shrink_and_leave(events):
    index, depths = KvIndex(), {}
    for worker, depth in events:
        if depth is None:
            index.forget(worker)
        else:
            index.update(worker, stored=[*HASHES[:depth], b"other"], removed=HASHES[depth:])
        depths[worker] = depth
        for length in range(10):
            expected = {w: min(held, length) for w, held in depths.items() if held and length}
            assert index.overlaps(HASHES[:length]) == expected
