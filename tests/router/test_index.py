from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from baton.router.index import KvIndex
from baton.runtime.events import Load, Report

NAMES = [bytes([n]) for n in range(5)]
SOME = st.lists(st.sampled_from(NAMES))
EVENTS = st.tuples(
    st.sampled_from(["snapshot", "change", "change", "leave"]), st.sampled_from("abc"), SOME, SOME
)


@given(st.lists(EVENTS, max_size=25))
def test_overlaps_are_those_of_a_set_per_worker(events):
    index, caches = KvIndex(), {}
    for kind, worker, stored, removed in events:
        if kind == "leave":
            index.forget(worker)
            caches.pop(worker, None)
        elif kind == "snapshot":
            index.apply(worker, Report(0, True, stored, (), Load()))
            caches[worker] = set(stored)
        else:
            index.apply(worker, Report(0, False, stored, removed, Load()))
            if worker in caches:
                caches[worker] = caches[worker] - set(removed) | set(stored)
        assert index.overlaps(NAMES) == {
            worker: len(list(takewhile(cache.__contains__, NAMES)))
            for worker, cache in caches.items()
        }
