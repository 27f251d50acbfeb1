"""Tokenizing text, with the tokens of recent words remembered.

Most of a tokenizer's time goes on finding the words, and most words have come before. Where no
token can span the space after a word, a text's tokens are those of its words, joined.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from typing import Any

from tokenizers import Tokenizer

from baton.runtime.model_files.vocabularies import SPLITTINGS

# Behind ASCII only: Python and the tokenizer need not agree on what else is a space.
_SPACE_AFTER_WORD = re.compile(" (?<=[!-~] )")
_MOST_WORDS = 30_000  # Some 6 MB of English.
_LONGEST_WORD, _MOST_WORD_TOKENS = 32, 6  # Longer ones seldom come again.
_LONGEST_TEXT = 1 << 17  # Cutting a text holds the GIL.


class Words:
    """Threads may share it. Its tokenizer must neither truncate nor pad."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._has_words = tokenizer, keeps_words_apart(tokenizer)
        self._known: dict[str, tuple[int, ...]] = {}  # Each with the space before it.
        marked = tokenizer.encode("a")
        num_before = len(list(takewhile(lambda id_: id_ is None, marked.sequence_ids)))
        num_own = len(tokenizer.encode("a", add_special_tokens=False))
        self._before, self._after = marked.ids[:num_before], marked.ids[num_before + num_own :]

    def encode(self, text: str, add_special_tokens: bool, is_private: bool = False) -> list[int]:
        """A private text is kept apart, or its time could tell which words others have sent.

        Both of the tokenizer's calls here let go of the GIL, unlike its `encode`.
        """
        can_cut = self._has_words and not is_private and len(text) <= _LONGEST_TEXT
        if not can_cut or len(parts := _SPACE_AFTER_WORD.split(text)) < 3:
            encode = self._tokenizer.encode_batch_fast
            return list(encode([text], add_special_tokens=add_special_tokens)[0].ids)
        first, *words, last = parts
        found = list(map(self._known.get, words))
        unknown = list({word for word, ids in zip(words, found, strict=True) if ids is None})
        head, *others, tail = self._encode_each([first, *unknown, last])
        new = dict(zip(unknown, others, strict=True))
        tokens = list(head)
        for word, ids in zip(words, found, strict=True):
            tokens += new[word] if ids is None else ids
        tokens += tail
        if len(self._known) + len(new) > _MOST_WORDS:
            self._known = {}
        for word, ids in new.items():
            if len(word) <= _LONGEST_WORD and len(ids) <= _MOST_WORD_TOKENS:
                self._known[word] = ids
        return self.with_special_tokens(tokens) if add_special_tokens else tokens

    def with_special_tokens(self, tokens: Sequence[int]) -> list[int]:
        return [*self._before, *tokens, *self._after]

    def _encode_each(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """As one text, which is three times as quick as one by one."""
        (encoding,) = self._tokenizer.encode_batch([" ".join(words)], add_special_tokens=False)
        ids, ends = tuple(encoding.ids), [end for _, end in encoding.offsets]
        cuts = [bisect_left(ends, start) for start in accumulate(len(w) + 1 for w in words)]
        return [ids[start:end] for start, end in pairwise([0, *cuts])]


def keeps_words_apart(tokenizer: Tokenizer) -> bool:
    """True only of the byte-level kinds whose patterns are known to."""
    for marker in tokenizer.get_added_tokens_decoder().values():
        looks_back = marker.single_word and marker.content.startswith(" ")
        if looks_back or marker.rstrip or _SPACE_AFTER_WORD.search(marker.content):
            return False
    if any(step["type"] != "NFC" for step in _steps(tokenizer.normalizer, "normalizers")):
        return False
    steps = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    match [step for step in steps if step["type"] != "Digits"]:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return True
        case [
            {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False},
        ]:
            return any(pattern == known.pattern for known in SPLITTINGS.values())
    return False


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    """Of a tokenizer's stage, as its file has them."""
    if stage is None:
        return []
    description = json.loads(stage.__getstate__())
    return list(description.get(key, [description]))
