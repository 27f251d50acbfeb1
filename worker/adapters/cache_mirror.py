"""vLLM's cache under Baton's names for its blocks, from its KV events. No I/O."""

from array import array
from collections import Counter, deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec

from baton.runtime.blocks import BlockHash, CacheChanges, block_hashes, root_hash
from baton.runtime.cards import Fingerprint

_RECENT_PROMPTS = 64
_Hash = bytes | int
_Key = tuple[int | None, _Hash]  # With its group of layers.


class _Stored(msgspec.Struct, tag="BlockStored"):
    block_hashes: list[_Hash]
    parent_block_hash: _Hash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class _Removed(msgspec.Struct, tag="BlockRemoved"):
    block_hashes: list[_Hash]
    medium: str | None = None
    group_idx: int | None = None


class _Cleared(msgspec.Struct, tag="AllBlocksCleared"):
    pass


_KINDS: dict[object, type[msgspec.Struct]] = {
    kind.__struct_config__.tag: kind for kind in (_Stored, _Removed, _Cleared)
}


class CacheMirror:
    def __init__(self, fingerprint: Fingerprint) -> None:
        self.changes = CacheChanges()
        self._fingerprint, self._block_size = fingerprint, fingerprint.block_size
        # A block's name is last. Before it come any that are known only as its ancestors.
        self._blocks: dict[_Key, Sequence[BlockHash]] = {}
        self._counts: Counter[BlockHash] = Counter()
        self._prompts: deque[tuple[bytes, Sequence[BlockHash]]] = deque(maxlen=_RECENT_PROMPTS)

    def names(self) -> list[BlockHash]:
        return list(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def expect(self, prompt: Sequence[int], names: Sequence[BlockHash]) -> int:
        """Told of a prompt on its way to the server, gives how many of its tokens are cached."""
        self._prompts.appendleft((array("I", prompt).tobytes(), names))
        reusable = names[: (len(prompt) - 1) // self._block_size]
        return self._block_size * sum(1 for _ in takewhile(self._counts.__contains__, reusable))

    def apply(self, payload: bytes) -> None:
        """Raises `ValueError` if it is no batch of events."""
        try:
            events = list(map(_read, msgspec.msgpack.decode(payload)[1]))
        except (TypeError, LookupError, RecursionError) as error:
            raise ValueError(str(error)) from error
        for event in events:
            match event:
                case _Stored(medium=None | "GPU"):
                    self._store(event)
                case _Removed(medium=None | "GPU"):
                    for hash_ in event.block_hashes:
                        self._drop((event.group_idx, hash_))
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
            keys  # Images, say, which no request of ours has.
            or not isinstance(salt, str)
            or event.lora_id is not None
            or event.kv_cache_spec_kind not in (None, "full_attention", "mla_attention")
            or (event.block_size, len(tokens)) != (size, size * len(event.block_hashes))
            or not (tokens and min(tokens) >= 0 and max(tokens) < 2**32)
        ):
            return
        if event.parent_block_hash is None:
            parent = root_hash(self._fingerprint, salt)
        elif line := self._blocks.get(key := (group, event.parent_block_hash)):
            parent = line[-1]
        elif line := self._ancestors(tokens):
            self._hold(key, line)
            parent = line[-1]
        else:
            return
        for hash_, name in zip(event.block_hashes, block_hashes(parent, tokens, size), strict=True):
            self._hold((group, hash_), [name])

    def _ancestors(self, tokens: Sequence[int]) -> Sequence[BlockHash]:
        """Of blocks whose parent was stored before we listened, if they fit only one prefix.

        Without this, nothing behind an old system prompt would ever be known.
        """
        wanted, step, lines = array("I", tokens).tobytes(), 4 * self._block_size, {}
        for prompt, names in self._prompts:
            at = prompt.find(wanted[:step], step)
            if at > 0 and at % step == 0 and wanted.startswith(prompt[at : at + len(wanted)]):
                lines[names[at // step - 1]] = names[: at // step]
        return lines.popitem()[1] if len(lines) == 1 else ()

    def _hold(self, key: _Key, line: Sequence[BlockHash]) -> None:
        if key not in self._blocks:
            self._blocks[key] = line
            for name in line:
                if name not in self._counts:
                    self.changes.note(name, stored=True)
                self._counts[name] += 1

    def _drop(self, key: _Key) -> None:
        for name in self._blocks.pop(key, ()):
            self._counts[name] -= 1
            if not self._counts[name]:
                del self._counts[name]
                self.changes.note(name, stored=False)


def _read(event: Any) -> object:
    """Up to release 0.23 an event is a list: its tag, then its fields in order."""
    is_listed = isinstance(event, list)
    if (kind := _KINDS.get(event[0] if is_listed else event["type"])) is None:
        return None
    fields = dict(zip(kind.__struct_fields__, event[1:], strict=False)) if is_listed else event
    return msgspec.convert(fields, kind, builtin_types=[bytes])
