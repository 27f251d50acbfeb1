"""The names of KV blocks. A name stands for a block's tokens and everything before them."""

import asyncio
import struct
from bisect import bisect_left
from collections.abc import Sequence
from hashlib import blake2b

from baton.runtime.cards import Fingerprint

BlockHash = bytes
HASH_BYTES = 16

_LONG_PROMPT_TOKENS = 2048  # Shorter ones are hashed in less time than a hop to a thread takes.


class CacheChanges:
    """What a cache has gained and lost since it was last reported."""

    def __init__(self) -> None:
        self._is_stored: dict[BlockHash, bool] = {}

    def note(self, name: BlockHash, stored: bool) -> None:
        if self._is_stored.pop(name, None) is None:  # Otherwise this undoes an unreported change.
            self._is_stored[name] = stored

    def take(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The names stored and removed. No name is in both."""
        changes, self._is_stored = self._is_stored.items(), {}
        return [n for n, stored in changes if stored], [n for n, stored in changes if not stored]


def root_hash(fingerprint: Fingerprint, cache_salt: str) -> BlockHash:
    """The parent of a sequence's first block."""
    seed = fingerprint.digest() + cache_salt.encode()
    return blake2b(seed, digest_size=HASH_BYTES, person=b"baton root").digest()


def block_hashes(parent: BlockHash, tokens: Sequence[int], block_size: int) -> list[BlockHash]:
    """Names for the whole blocks in `tokens`, which follow the block called `parent`."""
    packed = struct.pack(f"<{len(tokens)}I", *tokens)
    step = 4 * block_size
    names = []
    for end in range(step, len(packed) + 1, step):
        parent = blake2b(parent + packed[end - step : end], digest_size=HASH_BYTES).digest()
        names.append(parent)
    return names


async def hash_prompt(root: BlockHash, tokens: Sequence[int], block_size: int) -> list[BlockHash]:
    """`block_hashes`, for callers on the event loop."""
    if len(tokens) < _LONG_PROMPT_TOKENS:
        return block_hashes(root, tokens, block_size)
    return await asyncio.to_thread(block_hashes, root, tokens, block_size)


def count_shared(ours: Sequence[BlockHash], theirs: Sequence[BlockHash]) -> int:
    """The blocks of two prompts' common prefix. Once names differ, they never agree again."""
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda i: ours[i] != theirs[i])


def is_worth_awaiting(num_held: int, num_shared: int, num_theirs: int) -> bool:
    """Whether to wait for shared blocks that a prefill worker is to compute for another prompt.

    That prompt's place in the queue goes by its whole length, so not if they are a small part.
    """
    return 2 * (num_shared - num_held) >= num_theirs - num_held


def split_hashes(joined: bytes) -> list[BlockHash]:
    return [joined[at : at + HASH_BYTES] for at in range(0, len(joined), HASH_BYTES)]
