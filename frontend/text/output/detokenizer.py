"""Text from tokens as they come, at a cost per token that does not grow with the reply."""

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
_MOST_BYTES_SHORT = 3  # An unfinished character is at most this many bytes, and so tokens.


class Spelling:
    """The text of tokens, for all of one model's replies.

    Some decoders drop the space that opens a text. So within a text, tokens are decoded behind an
    anchor, a token that spells a plain letter.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._singles: dict[int, str] = {}  # Nearly every token is decoded alone.

    def at_start(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def within_text(self, tokens: list[int]) -> str:
        if len(tokens) != 1:
            return self._behind_anchor(tokens)
        if (text := self._singles.get(tokens[0])) is None:
            text = self._singles[tokens[0]] = self._behind_anchor(tokens)
        return text

    def _behind_anchor(self, tokens: list[int]) -> str:
        return self.at_start(self._anchor + tokens)[self._anchor_length :]


class Detokenizer:
    """Tokens are held until they end on a whole character."""

    def __init__(self, spelling: Spelling, within_text: bool, skipped: frozenset[int]) -> None:
        self._skipped, self._decode_within = skipped, spelling.within_text
        self._decode = spelling.within_text if within_text else spelling.at_start
        self._held: list[int] = []

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._held.append(token)
        text = self._decode(self._held)
        if not text.endswith(_REPLACEMENT):
            self._held, self._decode = [], self._decode_within
            return text
        # Bytes that will never be a character must not pile up.
        head, tail = self._held[:-_MOST_BYTES_SHORT], self._held[-_MOST_BYTES_SHORT:]
        if head and (settled := self._decode(head)) + self._decode_within(tail) == text:
            self._held, self._decode = tail, self._decode_within
            return settled
        return ""

    def flush(self) -> str:
        """What is held, with U+FFFD for a character that was cut short."""
        held, self._held = self._held, []
        return self._decode(held)
