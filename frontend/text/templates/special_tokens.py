"""Tokenizes a rendered chat so that only text that the template wrote can become a marker.

A marker is an added token, special or not, such as `<|im_end|>`. If a client's text contains one,
even in two halves, the model reads it as ordinary text. docs/reference/tools.md has the exceptions.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from baton.frontend.text.templates.provenance import UNTRUSTED, mask_of, plain

# Gemma 3 has these as added tokens. `<s>` is left out, as it begins a text for other models.
_HTML_TAG = re.compile(
    "</?(a|b|i|u|em|strong|sub|sup|code|span|div|img|iframe|ul|li|h[1-6]|blockquote|footer|html|body"
    "|table|caption|thead|tbody|tfoot|tr|th|td)>"
)


class _Match(NamedTuple):
    """A marker in an encoded text: its index among the tokens, and its span of characters."""

    position: int
    start: int
    end: int
    is_trusted: bool


class MarkerGuard:
    """Keeps untrusted text from becoming one of a tokenizer's markers. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._markers = {id_: each for id_, each in added.items() if not _is_plain(tokenizer, each)}
        self.texts = {id_: each.content for id_, each in self._markers.items()}
        # Whether every marker matches its exact text, wherever that occurs.
        self._are_literal = not any(
            each.single_word or (each.normalized and self._normalized(each.content) != each.content)
            for each in self._markers.values()
        )
        # A second tokenizer shares the vocabulary but has no markers. Text that follows a marker is
        # encoded after a placeholder token, since some tokenizers treat a text's start specially.
        self._markerless = second = Tokenizer(tokenizer.model)
        second.normalizer, second.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._placeholders = {normalized: secrets.token_hex(16) for normalized in (False, True)}
        kept = {id_: each for id_, each in added.items() if id_ not in self._markers}
        placeholders = [AddedToken(text, normalized=n) for n, text in self._placeholders.items()]
        second.add_tokens([*kept.values(), *placeholders])
        self._original_ids = {second.token_to_id(each.content): id_ for id_, each in kept.items()}

    def are_all_trusted(self, text: str, tokens: Sequence[int]) -> bool:
        """Checks a text's ordinary encoding, which is over 20% cheaper than `encode`."""
        mask, at = mask_of(text), 0
        for content in filter(None, map(self.texts.get, tokens)):
            at = text.find(content, at)
            if at < 0 or not mask.startswith(content, at):
                return False
            at += len(content)
        return self._are_literal

    def encode(self, text: str) -> list[int]:
        """Encodes a traced text, with its untrusted markers as ordinary text.

        Only a span between two trusted markers that contains an untrusted one is encoded again.
        So a turn's ids do not depend on later turns, and prefix caching keeps working.
        """
        mask = mask_of(text)
        searched = text = plain(text)
        while True:
            encoding = _encode(self._tokenizer, searched)
            found = list(self._find(encoding, text, mask))
            # A match that is partly untrusted may overlap a trusted marker, so search again.
            if (blanked := _blank_mixed_markers(searched, mask, found)) == searched:
                break
            searched = blanked
        ids, tokens = [*encoding.ids], list[int]()
        last, has_untrusted = _Match(-1, 0, 0, is_trusted=True), False
        for each in [*found, _Match(len(ids), len(text), len(text), is_trusted=True)]:
            if not each.is_trusted:
                has_untrusted = True
                continue
            between, marker = text[last.end : each.start], ids[each.position : each.position + 1]
            if has_untrusted or between != searched[last.end : each.start]:
                before = self._markers[ids[last.position]] if last.position >= 0 else None
                after = self._markers[marker[0]] if marker else None
                tokens += self._encode_as_text(between, before, after) + marker
            else:
                tokens += ids[last.position + 1 : each.position + 1]
            last, has_untrusted = each, False
        return tokens

    def _find(self, encoding: Encoding, text: str, mask: str) -> Iterator[_Match]:
        for position, id_ in enumerate(encoding.ids):
            if id_ in self._markers:
                start, end = _span(encoding, position)
                written = text[start:end]  # This includes any whitespace that the marker strips.
                core = written.strip() or written
                core_start = start + written.find(core)
                is_trusted = UNTRUSTED not in core and mask.startswith(core, core_start)
                yield _Match(position, start, end, is_trusted)

    def _encode_as_text(
        self, text: str, before: AddedToken | None, after: AddedToken | None
    ) -> list[int]:
        """Encodes the text between the markers `before` and `after`, and matches no marker."""
        text = text.lstrip() if before and before.rstrip else text
        text = text.rstrip() if after and after.lstrip else text
        text = self._placeholders[before.normalized] + text if before else text
        encoding, tokens = _encode(self._markerless, text), list[int]()
        for position, id_ in list(enumerate(encoding.ids))[bool(before) :]:
            if id_ in self._original_ids:
                tokens.append(self._original_ids[id_])
            elif id_ in self._markers:
                tokens += self._spell_out(id_, text[slice(*_span(encoding, position))])
            else:
                tokens.append(id_)
        return tokens

    def _spell_out(self, id_: int, written: str) -> list[int]:
        """Spells a marker out if the vocabulary matched it as a word. A real <unk> is kept."""
        if (content := self.texts[id_]) not in self._normalized(written):
            return [id_]
        return [token.id for letter in content for token in self._markerless.model.tokenize(letter)]

    def _normalized(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text


def _is_plain(tokenizer: Tokenizer, token: AddedToken) -> bool:
    """Whether an added token is plain text: whitespace (as in GPT-NeoX), a word or an HTML tag."""
    content = token.content
    is_ordinary = content.isalnum() or bool(_HTML_TAG.fullmatch(content))
    is_word = is_ordinary and tokenizer.model.token_to_id(content) is not None
    return not token.special and (is_word or not content.replace("▁", " ").strip())


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    """Unlike `encode`, `encode_batch` releases the GIL."""
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def _span(encoding: Encoding, position: int) -> tuple[int, int]:
    return encoding.token_to_chars(position) or (0, 0)


def _blank_mixed_markers(text: str, mask: str, found: Sequence[_Match]) -> str:
    """Blanks out the client's characters in each marker that is only partly trusted."""
    parts, at = list[str](), 0
    for each in found:
        part = mask[each.start : each.end]
        if not each.is_trusted and each.start >= at and part.replace(UNTRUSTED, "").strip():
            parts += text[at : each.start], part
            at = each.end
    return "".join([*parts, text[at:]])
