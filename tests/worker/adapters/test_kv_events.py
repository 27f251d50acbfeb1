"""vLLM's events, under the block hashes that a router computes for the same prompts."""

from contextlib import asynccontextmanager, suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.runtime.blocks import block_hashes, root_hash
from baton.runtime.settings.kv_cache import KvEventsConfig
from baton.runtime.tasks import in_background
from baton.worker.adapters.cache_mirror import CacheMirror
from baton.worker.adapters.kv_events import KvEventSubscriber
from support.fakes.vllm import Publisher
from support.in_process import random_prompt
from support.inputs.cards import FINGERPRINT
from support.waiting import until

FIRST, SECOND, THIRD = (random_prompt(48, seed) for seed in range(3))


def hashes_of(*prompts, salt=""):
    return [n for each in prompts for n in block_hashes(root_hash(FINGERPRINT, salt), each, 16)]


@asynccontextmanager
async def listening(publisher):
    mirror, source = CacheMirror(FINGERPRINT), KvEventsConfig(**publisher.config("127.0.0.1"))
    async with in_background(KvEventSubscriber(source, mirror, lambda: None).follow()):
        await publisher.await_subscriber()
        yield mirror, lambda expected: until(lambda: set(mirror.hashes) == set(expected))


@pytest.mark.parametrize("old", [False, True])
async def test_the_cache_is_followed_from_before_the_start_and_over_a_gap(old):
    async with Publisher(old).running() as publisher:
        await publisher.store(FIRST[:32])
        async with listening(publisher) as (mirror, holds):
            await publisher.store(FIRST)
            await holds(hashes_of(FIRST))
            publisher.is_deaf = True
            await publisher.evict(1)
            await publisher.store(SECOND, salt="mine")
            publisher.is_deaf = False
            await publisher.store(THIRD)
            await holds(expected := hashes_of(FIRST[:32], THIRD) + hashes_of(SECOND, salt="mine"))
            assert set(mirror.changes.take()[0]) == set(expected)
            await publisher.publish("SomethingNew", size=1)
            await publisher.publish("AllBlocksCleared")
            await holds([])


async def test_after_a_gap_that_no_replay_fills_nothing_old_is_believed():
    async with Publisher(buffer_steps=1).running() as publisher, listening(publisher) as (_, holds):
        await publisher.store(FIRST)
        await holds(hashes_of(FIRST))
        publisher.is_deaf = True
        await publisher.evict(3)
        publisher.is_deaf = False
        await publisher.store(SECOND)
        await holds(hashes_of(SECOND))


async def test_blocks_behind_a_prefix_that_was_never_heard_of_are_placed_by_our_own_prompts():
    async with Publisher(buffer_steps=0).running() as publisher:
        await publisher.store(FIRST)
        async with listening(publisher) as (mirror, holds):
            assert mirror.note_prompt(FIRST + SECOND, hashes_of(FIRST + SECOND)) == 0
            await publisher.store(FIRST + SECOND)
            await holds(hashes_of(FIRST + SECOND))
            assert mirror.note_prompt(FIRST + THIRD, hashes_of(FIRST + THIRD)) == 48
            await publisher.evict(4)
            await holds([])


STORED = {"type": "BlockStored", "block_hashes": [7], "parent_block_hash": None}
STORED |= {"token_ids": FIRST[:16], "block_size": 16}


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        ({}, True),
        ({"medium": "CPU"}, False),
        ({"lora_id": 1}, False),
        ({"extra_keys": [[["image", 0]]]}, False),
        ({"block_size": 8, "block_hashes": [7, 8]}, False),
        ({"kv_cache_spec_kind": "sliding_window"}, False),
        ({"parent_block_hash": 6}, False),
    ],
)
def test_only_blocks_that_our_requests_could_reuse_are_kept(change, is_kept):
    mirror = CacheMirror(FINGERPRINT)
    mirror.apply(msgspec.msgpack.encode([0.0, [STORED | change]]))
    assert list(mirror.hashes) == hashes_of(FIRST[:16]) * is_kept


VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=17),
)


@given(st.dictionaries(st.sampled_from([*STORED, "extra_keys"]), VALUES), VALUES, st.binary())
def test_garbage_raises_nothing_but_value_errors(change, value, data):
    for batch in [0, [STORED | change]], [0, [value]], value:
        for payload in msgspec.msgpack.encode(batch), data:
            mirror = CacheMirror(FINGERPRINT)
            with suppress(ValueError):
                mirror.apply(payload)
            assert len(mirror.hashes) <= 1
