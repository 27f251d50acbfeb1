"""Incremental detokenization, at a constant cost per token.

`tokenizers.decoders.DecodeStream` is not used. On prose it takes twice the CPU time (0.9 against
0.4 µs per token), its time is quadratic in a run of invalid UTF-8, and it cannot be flushed.
"""

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_PARTIAL_TOKENS = 3  # An incomplete character has at most 3 bytes, and so at most 3 tokens.


class TokenDecoder:
    """Decodes tokens for all the replies of one model, with a cache for single tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self._tokenizer = tokenizer
        self._prefix = tokenizer.encode("a", add_special_tokens=False).ids
        self._prefix_length = len(tokenizer.decode(self._prefix))
        self.whole_texts: dict[int, str] = {}  # Of single tokens that end on a whole character.

    def at_start(self, tokens: list[int]) -> str:
        """Decodes the start of a text, where SentencePiece's decoder drops a leading space."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def within_text(self, tokens: list[int]) -> str:
        """Decodes tokens that follow other text. A dummy prefix keeps their leading space."""
        if len(tokens) == 1 and (text := self.whole_texts.get(tokens[0])):
            return text
        text = self.at_start(self._prefix + tokens)[self._prefix_length :]
        if len(tokens) == 1 and not text.endswith(_REPLACEMENT):
            self.whole_texts[tokens[0]] = text
        return text


class Detokenizer:
    """Decodes one reply. It holds tokens back until they end on a complete character."""

    def __init__(self, decoder: TokenDecoder, within_text: bool, skipped: frozenset[int]) -> None:
        self._skipped, self._decode_within = skipped, decoder.within_text
        self._decode = self._decode_within if within_text else decoder.at_start
        self._held: list[int] = []
        self._whole_texts = decoder.whole_texts

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        is_plain = not self._held and self._decode is self._decode_within
        if is_plain and (text := self._whole_texts.get(token)):
            return text
        self._held.append(token)
        text = self._decode(self._held)
        if not text.endswith(_REPLACEMENT):
            self._held, self._decode = [], self._decode_within
            return text
        # Release bytes that can no longer become a character, so that they do not accumulate.
        head, tail = self._held[:-_MAX_PARTIAL_TOKENS], self._held[-_MAX_PARTIAL_TOKENS:]
        if head and (released := self._decode(head)) + self._decode_within(tail) == text:
            self._held, self._decode = tail, self._decode_within
            return released
        return ""

    def flush(self) -> str:
        """Returns the held text, with U+FFFD in place of an incomplete character."""
        held, self._held = self._held, []
        return self._decode(held)
