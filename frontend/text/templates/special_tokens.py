"""Tokenizing a rendered chat, so that only what its template wrote becomes an added token."""

import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from baton.frontend.text.templates.provenance import HIDDEN, plain, shadow_of, with_shadow


class _Found(NamedTuple):
    """An added token, by its place among a text's tokens and by its characters."""

    place: int
    start: int
    end: int
    is_own: bool


class Markers:
    """A tokenizer's added tokens, special or not. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._markers = {id_: each for id_, each in added.items() if not _is_text(tokenizer, each)}
        self._contents = {id_: each.content for id_, each in self._markers.items()}
        # Whether each is matched wherever it is written.
        self._are_literal = not any(
            each.single_word or (each.normalized and self._normalized(each.content) != each.content)
            for each in self._markers.values()
        )
        # It shares the vocabulary, and matches no marker. A text that follows one is tokenized
        # behind a stand-in, since some tokenizers treat the start of a text differently.
        self._bare = bare = Tokenizer(tokenizer.model)
        bare.normalizer, bare.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._stand_ins = {kind: secrets.token_hex(16) for kind in (False, True)}
        kept = {id_: each for id_, each in added.items() if id_ not in self._markers}
        stand_ins = [AddedToken(text, normalized=kind) for kind, text in self._stand_ins.items()]
        bare.add_tokens([*kept.values(), *stand_ins])
        self._true_ids = {bare.token_to_id(each.content): id_ for id_, each in kept.items()}

    def contents(self) -> Collection[str]:
        return self._contents.values()

    def are_own(self, text: str, tokens: Sequence[int]) -> bool:
        """A quick proof that the template wrote every marker among a text's usual tokens."""
        shadow, at = shadow_of(text), 0
        for content in filter(None, map(self._contents.get, tokens)):
            at = text.find(content, at)
            if at < 0 or not shadow.startswith(content, at):
                return False
            at += len(content)
        return self._are_literal

    def encode(self, text: str) -> list[int]:
        """Between two markers of the template's, a text that holds no other keeps its usual ids.

        So the ids of a turn do not depend on what later turns hold.
        """
        shadow = shadow_of(text)
        searched = text = plain(text)
        while True:
            encoding = _encode(self._tokenizer, searched)
            found = list(self._find(encoding, text, shadow))
            # One that begins in a client's text and ends in the template's may hide a true one.
            if (hidden := _without_halves(searched, shadow, found)) == searched:
                break
            searched = hidden
        ids, tokens = [*encoding.ids], list[int]()
        last, is_forged = _Found(-1, 0, 0, is_own=True), False
        for each in [*found, _Found(len(ids), len(text), len(text), is_own=True)]:
            if not each.is_own:
                is_forged = True
                continue
            between, marker = text[last.end : each.start], ids[each.place : each.place + 1]
            if is_forged or between != searched[last.end : each.start]:
                before = self._markers[ids[last.place]] if last.place >= 0 else None
                after = self._markers[marker[0]] if marker else None
                tokens += self._as_text(between, before, after) + marker
            else:
                tokens += ids[last.place + 1 : each.place + 1]
            last, is_forged = each, False
        return tokens

    def _find(self, encoding: Encoding, text: str, shadow: str) -> Iterator[_Found]:
        for place, id_ in enumerate(encoding.ids):
            if id_ in self._markers:
                start, end = _span(encoding, place)
                written = text[start:end]  # With any blank space that the marker strips.
                core = written.strip() or written
                is_own = HIDDEN not in core and shadow.startswith(core, start + written.find(core))
                yield _Found(place, start, end, is_own)

    def _as_text(self, text: str, before: AddedToken | None, after: AddedToken | None) -> list[int]:
        text = text.lstrip() if before and before.rstrip else text
        text = text.rstrip() if after and after.lstrip else text
        text = self._stand_ins[before.normalized] + text if before else text
        encoding, tokens = _encode(self._bare, text), list[int]()
        for place, id_ in list(enumerate(encoding.ids))[bool(before) :]:
            if id_ in self._true_ids:
                tokens.append(self._true_ids[id_])
            elif id_ in self._markers:
                tokens += self._spelled(id_, text[slice(*_span(encoding, place))])
            else:
                tokens.append(id_)
        return tokens

    def _spelled(self, id_: int, written: str) -> list[int]:
        """Some vocabularies reach a marker as they do a word. An unknown token stays one."""
        if (content := self._contents[id_]) not in self._normalized(written):
            return [id_]
        return [token.id for letter in content for token in self._bare.model.tokenize(letter)]

    def _normalized(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text


class AllowedMarkers:
    """Those that become tokens in a text that the template did not write."""

    def __init__(self, markers: Collection[str]) -> None:
        longest_first = sorted(filter(None, markers), key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def in_(self, text: str) -> str:
        if len(parts := self._pattern.split(text)) == 1:
            return text
        parts[::2] = [HIDDEN * len(part) for part in parts[::2]]
        return with_shadow(text, "".join(parts))


def _is_text(tokenizer: Tokenizer, token: AddedToken) -> bool:
    """Runs of blank space, as GPT-NeoX adds for indentation, and the vocabulary's own words."""
    content = token.content
    is_word = content.isalnum() and tokenizer.model.token_to_id(content) is not None
    return not token.special and (is_word or not content.replace("▁", " ").strip())


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    """As a batch, which lets go of the GIL."""
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def _span(encoding: Encoding, place: int) -> tuple[int, int]:
    return encoding.token_to_chars(place) or (0, 0)


def _without_halves(text: str, shadow: str, found: Sequence[_Found]) -> str:
    """With the client's part hidden, of each marker that the template wrote a part of."""
    pieces, at = list[str](), 0
    for each in found:
        part = shadow[each.start : each.end]
        if not each.is_own and each.start >= at and part.replace(HIDDEN, "").strip():
            pieces += text[at : each.start], part
            at = each.end
    return "".join([*pieces, text[at:]])
