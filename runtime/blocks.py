"""The hashes of KV blocks. A block's hash covers its own tokens and all tokens before them."""

import asyncio
import struct
from bisect import bisect_left
from collections.abc import Sequence
from hashlib import blake2b

from baton.runtime.cards import Fingerprint

BlockHash = bytes
HASH_BYTES = 16

_LONG_PROMPT_TOKENS = 2048  # Hashing a shorter one costs less than a switch of threads.


class CacheChanges:
    """What a cache has gained and lost since it was last reported."""

    def __init__(self) -> None:
        self._is_stored: dict[BlockHash, bool] = {}

    def note(self, block_hash: BlockHash, stored: bool) -> None:
        # If there was one, the two changes cancel out.
        if self._is_stored.pop(block_hash, None) is None:
            self._is_stored[block_hash] = stored

    def take(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The hashes stored and the hashes removed. None is in both lists."""
        changes, self._is_stored = self._is_stored.items(), {}
        return [h for h, stored in changes if stored], [h for h, stored in changes if not stored]


def root_hash(fingerprint: Fingerprint, cache_salt: str) -> BlockHash:
    """The parent hash of a sequence's first block."""
    seed = fingerprint.digest() + cache_salt.encode()
    return blake2b(seed, digest_size=HASH_BYTES, person=b"baton root").digest()


def block_hashes(parent: BlockHash, tokens: Sequence[int], block_size: int) -> list[BlockHash]:
    """Hash each whole block of `tokens`. `parent` is the hash of the block before them."""
    packed = struct.pack(f"<{len(tokens)}I", *tokens)
    step = 4 * block_size
    hashes = []
    for end in range(step, len(packed) + 1, step):
        parent = blake2b(parent + packed[end - step : end], digest_size=HASH_BYTES).digest()
        hashes.append(parent)
    return hashes


async def hash_prompt(root: BlockHash, tokens: Sequence[int], block_size: int) -> list[BlockHash]:
    """`block_hashes` for the event loop. A long prompt is hashed on another thread."""
    if len(tokens) < _LONG_PROMPT_TOKENS:
        return block_hashes(root, tokens, block_size)
    return await asyncio.to_thread(block_hashes, root, tokens, block_size)


def count_shared(ours: Sequence[BlockHash], theirs: Sequence[BlockHash]) -> int:
    """The blocks in two prompts' common prefix. Hashes are chained, so bisection finds it."""
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda i: ours[i] != theirs[i])


def is_worth_awaiting(num_held: int, num_shared: int, num_theirs: int) -> bool:
    """Whether to wait for shared blocks that a prefill worker will compute for another prompt.

    That prompt queues by its whole length, so waiting pays only if at least half of it is shared.
    """
    return 2 * (num_shared - num_held) >= num_theirs - num_held


def split_hashes(joined: bytes) -> list[BlockHash]:
    return [joined[at : at + HASH_BYTES] for at in range(0, len(joined), HASH_BYTES)]
