"""Text from tokens as they come, at a cost per token that does not grow with the reply."""

from collections.abc import Container

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
_MOST_BYTES_SHORT = 3  # An unfinished character is at most this many bytes, and so tokens.


class Detokenizer:
    """Tokens are held until they end on a whole character.

    Some decoders drop the space that opens a text. So within a text, tokens are decoded behind an
    `anchor`, a token that spells a plain letter.
    """

    def __init__(
        self, tokenizer: Tokenizer, skipped: Container[int], anchor: list[int], within_text: bool
    ) -> None:
        self._tokenizer, self._skipped, self._anchor = tokenizer, skipped, anchor
        self._anchor_length = len(tokenizer.decode(anchor))
        self._within_text = within_text
        self._held: list[int] = []

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._held.append(token)
        text = self._decode(self._held)
        if not text.endswith(_REPLACEMENT):
            self._held, self._within_text = [], True
            return text
        # Bytes that will never be a character must not pile up.
        head, tail = self._held[:-_MOST_BYTES_SHORT], self._held[-_MOST_BYTES_SHORT:]
        if head and (settled := self._decode(head)) + self._decode_within(tail) == text:
            self._held, self._within_text = tail, True
            return settled
        return ""

    def flush(self) -> str:
        """What is held, with U+FFFD for a character that was cut short."""
        held, self._held = self._held, []
        return self._decode(held)

    def _decode(self, tokens: list[int]) -> str:
        return self._decode_within(tokens) if self._within_text else self._tokenizer.decode(tokens)

    def _decode_within(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(self._anchor + tokens)[self._anchor_length :])
