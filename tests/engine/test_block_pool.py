import pytest

from baton.engine.block_pool import BlockPool


def store(pool, *hashes):
    blocks = [
        pool.publish(block, block_hash) for block_hash in hashes for block in pool.allocate(1)
    ]
    pool.release(blocks)
    return blocks


def test_a_match_ends_at_the_first_missing_block():
    pool = BlockPool(4)
    blocks = store(pool, b"a", b"b", b"d")
    assert pool.match([b"a", b"b", b"c", b"d"]) == blocks[:2]


def test_eviction_takes_free_blocks_then_the_tail_of_the_oldest_prefix():
    pool = BlockPool(5)
    store(pool, b"a1", b"a2")
    store(pool, b"b1", b"b2")
    pool.take_changes()
    pool.allocate(1)
    assert pool.take_changes() == ([], [])
    pool.allocate(3)
    assert pool.take_changes() == ([], [b"a2", b"a1", b"b2"])


def test_a_pinned_block_is_never_evicted():
    pool = BlockPool(2)
    head, tail = store(pool, b"a", b"b")
    assert not pool.can_allocate(2, after_pinning=[tail])
    pool.pin([tail])
    assert pool.allocate(1) == [head]
    assert not pool.can_allocate(1)


def test_a_block_computed_twice_is_kept_once():
    pool = BlockPool(2)
    first, second = pool.allocate(2)
    assert pool.publish(first, b"a") == pool.publish(second, b"a") == first
    assert (pool.num_used, pool.num_free) == (1, 1)


def test_a_block_stored_and_evicted_between_reports_is_never_reported():
    pool = BlockPool(1)
    store(pool, b"a")
    store(pool, b"b")
    assert pool.take_changes() == ([b"b"], [])


def test_releasing_twice_is_caught():
    pool = BlockPool(1)
    with pytest.raises(ValueError, match="released more often"):
        pool.release(store(pool, b"a"))
