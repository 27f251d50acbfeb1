"""Mirrors the contents of vLLM's prefix cache from its KV events. It does no I/O.

vLLM hashes blocks differently from Baton. Its events list each block's tokens and parent, from
which this module computes the hashes that routers look up.
"""

from array import array
from collections import Counter, deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec

from baton.runtime.blocks import BlockHash, CacheChanges, block_hashes, root_hash
from baton.runtime.cards import Fingerprint

_RECENT_PROMPTS = 64
_VllmHash = bytes | int
_Key = tuple[int | None, _VllmHash]  # vLLM's KV cache group, and its hash of the block.


class _Stored(msgspec.Struct, tag="BlockStored"):
    block_hashes: list[_VllmHash]
    parent_block_hash: _VllmHash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class _Removed(msgspec.Struct, tag="BlockRemoved"):
    block_hashes: list[_VllmHash]
    medium: str | None = None
    group_idx: int | None = None


class _Cleared(msgspec.Struct, tag="AllBlocksCleared"):
    pass


_EVENT_TYPES: dict[object, type[msgspec.Struct]] = {
    kind.__struct_config__.tag: kind for kind in (_Stored, _Removed, _Cleared)
}


class CacheMirror:
    def __init__(self, fingerprint: Fingerprint) -> None:
        self.changes = CacheChanges()
        self._fingerprint, self._block_size = fingerprint, fingerprint.block_size
        # Baton's hash of each block comes last, after any ancestors that no event announced.
        self._blocks: dict[_Key, Sequence[BlockHash]] = {}
        self.hashes: Counter[BlockHash] = Counter()  # Counts the chains that include each hash.
        self._prompts: deque[tuple[bytes, Sequence[BlockHash]]] = deque(maxlen=_RECENT_PROMPTS)

    def note_prompt(self, prompt: Sequence[int], hashes: Sequence[BlockHash]) -> int:
        """Remembers a prompt that is about to be sent, and returns its cached tokens."""
        self._prompts.appendleft((array("I", prompt).tobytes(), hashes))
        reusable = hashes[: (len(prompt) - 1) // self._block_size]
        return self._block_size * sum(1 for _ in takewhile(self.hashes.__contains__, reusable))

    def apply(self, payload: bytes) -> None:
        """Applies one batch of events. Raises `ValueError` if the payload is not one."""
        try:
            events = list(map(_parse_event, msgspec.msgpack.decode(payload)[1]))
        except (TypeError, LookupError, RecursionError) as error:
            raise ValueError(str(error)) from error
        for event in events:
            match event:
                case _Stored(medium=None | "GPU"):
                    self._store(event)
                case _Removed(medium=None | "GPU"):
                    for vllm_hash in event.block_hashes:
                        self._drop((event.group_idx, vllm_hash))
                case _Cleared():
                    self.clear()

    def clear(self) -> None:
        for key in list(self._blocks):
            self._drop(key)

    def _store(self, event: _Stored) -> None:
        size, group, tokens = self._block_size, event.group_idx, event.token_ids
        keys = [key for each in event.extra_keys or () for key in each or ()]
        salt = keys.pop() if keys and event.parent_block_hash is None else ""
        if (
            keys  # Such as image hashes, which Baton's requests never have.
            or not isinstance(salt, str)
            or event.lora_id is not None
            or event.kv_cache_spec_kind not in (None, "full_attention", "mla_attention")
            or (event.block_size, len(tokens)) != (size, size * len(event.block_hashes))
            or not (tokens and min(tokens) >= 0 and max(tokens) < 2**32)
        ):
            return
        if event.parent_block_hash is None:
            parent = root_hash(self._fingerprint, salt)
        elif chain := self._blocks.get(key := (group, event.parent_block_hash)):
            parent = chain[-1]
        elif chain := self._ancestors(tokens):
            self._add(key, chain)
            parent = chain[-1]
        else:
            return
        own_hashes = block_hashes(parent, tokens, size)
        for vllm_hash, block_hash in zip(event.block_hashes, own_hashes, strict=True):
            self._add((group, vllm_hash), [block_hash])

    def _ancestors(self, tokens: Sequence[int]) -> Sequence[BlockHash]:
        """Finds the hashes of the prefix before `tokens`, by searching the recent prompts.

        It is needed when a block's parent was stored before the worker subscribed. Otherwise no
        block after a long-cached system prompt would ever be known. An ambiguous match is empty.
        """
        wanted, step, chains = array("I", tokens).tobytes(), 4 * self._block_size, {}
        for prompt, hashes in self._prompts:
            at = prompt.find(wanted[:step], step)
            if at > 0 and at % step == 0 and wanted.startswith(prompt[at : at + len(wanted)]):
                chains[hashes[at // step - 1]] = hashes[: at // step]
        return chains.popitem()[1] if len(chains) == 1 else ()

    def _add(self, key: _Key, chain: Sequence[BlockHash]) -> None:
        if key not in self._blocks:
            self._blocks[key] = chain
            for block_hash in chain:
                if block_hash not in self.hashes:
                    self.changes.note(block_hash, stored=True)
                self.hashes[block_hash] += 1

    def _drop(self, key: _Key) -> None:
        for block_hash in self._blocks.pop(key, ()):
            self.hashes[block_hash] -= 1
            if not self.hashes[block_hash]:
                del self.hashes[block_hash]
                self.changes.note(block_hash, stored=False)


def _parse_event(event: Any) -> object:
    """Up to vLLM 0.23, an event is an array of its tag and fields. After that it is a map."""
    is_array = isinstance(event, list)
    if (kind := _EVENT_TYPES.get(event[0] if is_array else event["type"])) is None:
        return None
    fields = dict(zip(kind.__struct_fields__, event[1:], strict=False)) if is_array else event
    return msgspec.convert(fields, kind, builtin_types=[bytes])
