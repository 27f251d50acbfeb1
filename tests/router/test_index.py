from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from baton.router.index import KvIndex

NAMES = [bytes([n]) for n in range(5)]
SOME = st.lists(st.sampled_from(NAMES))
EVENTS = st.tuples(st.sampled_from([True, False, False, False]), st.sampled_from("abc"), SOME, SOME)


@given(st.lists(EVENTS, max_size=25))
def test_overlaps_are_those_of_a_set_per_worker(events):
    index, caches = KvIndex(), {}
    for leaves, worker, stored, removed in events:
        if leaves:
            index.forget(worker)
            caches.pop(worker, None)
        else:
            index.update(worker, stored, removed)
            caches[worker] = (caches.get(worker, set()) | set(stored)) - set(removed)
        assert index.overlaps(NAMES) == {
            worker: len(list(takewhile(cache.__contains__, NAMES)))
            for worker, cache in caches.items()
        }
