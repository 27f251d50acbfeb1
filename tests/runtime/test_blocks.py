from dataclasses import replace
from hashlib import blake2b

from hypothesis import given
from hypothesis import strategies as st

from baton.runtime.blocks import block_hashes, hash_prompt, root_hash
from support.inputs.cards import FINGERPRINT

ROOT = root_hash(FINGERPRINT, "")
TOKENS = st.lists(st.integers(0, 2), max_size=14)


def test_a_name_is_blake2b_over_the_parent_and_little_endian_tokens():
    first = blake2b(ROOT + b"\x01\0\0\0\x02\x01\0\0", digest_size=16).digest()
    second = blake2b(first + b"\x03\0\0\0\x04\0\0\0", digest_size=16).digest()
    assert block_hashes(ROOT, [1, 258, 3, 4, 5], 2) == [first, second]


@given(TOKENS, TOKENS)
def test_names_are_equal_exactly_when_the_whole_prefixes_are(ours, theirs):
    pairs = zip(block_hashes(ROOT, ours, 2), block_hashes(ROOT, theirs, 2), strict=False)
    for count, (one, other) in enumerate(pairs, start=1):
        assert (one == other) == (ours[: 2 * count] == theirs[: 2 * count])


def test_the_root_depends_on_the_salt_and_on_every_field_of_the_fingerprint():
    changes = {"weights": "x", "quantization": "x", "rope": "x", "kv_dtype": "x", "block_size": 32}
    roots = {root_hash(replace(FINGERPRINT, **{k: v}), "") for k, v in changes.items()}
    assert len({ROOT, root_hash(FINGERPRINT, "salt"), *roots}) == 7


async def test_a_long_prompt_gets_the_same_names_off_the_loop():
    tokens = list(range(5000))
    assert await hash_prompt(ROOT, tokens, 16) == block_hashes(ROOT, tokens, 16)
