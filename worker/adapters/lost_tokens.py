"""Recovers the token ids that llama-server leaves out of its stream.

The server sends nothing for a token that ends inside a UTF-8 character. A later event has the text
of several tokens, their count, and only the last one's id.
"""

from baton.runtime.grammars import Grammars
from baton.runtime.model_files.text_files import TextFiles

_MAX_TOKEN_BYTES = 64


class TokenRecoverer:
    def __init__(self, files: TextFiles) -> None:
        """Reads the vocabulary, which blocks. Like the server's text, it skips special tokens."""
        vocabulary = Grammars(files).vocabulary()
        ordinary = (n for n in range(files.num_token_ids) if not vocabulary.is_special_token(n))
        self._token_bytes = {id_: vocabulary.decode_bytes([id_]) for id_ in ordinary}
        self._ids = {data: id_ for id_, data in self._token_bytes.items()}

    def recover(self, text: str, last: int, count: int) -> list[int]:
        """Returns tokens that decode to `text`: if possible, `count` of them, ending in `last`."""
        data, tail = text.encode(), self._token_bytes.get(last, b"")
        if data.endswith(tail):
            return [*self._tokenize(data.removesuffix(tail), count - 1), last]
        return self._tokenize(data, count)  # The server replaced invalid UTF-8 with U+FFFD.

    def _tokenize(self, data: bytes, count: int) -> list[int]:
        """Prefers tokens that end inside characters, since all of the lost ones did."""
        cuts = [end for end in range(1, len(data)) if data[end] & 0xC0 == 0x80]
        options = self._tokenizations(data, [*cuts, len(data)])
        options = options or self._tokenizations(data, [*range(1, len(data) + 1)])
        return options[min(options, key=lambda length: abs(length - count))] if options else []

    def _tokenizations(self, data: bytes, ends: list[int]) -> dict[int, list[int]]:
        """One tokenization of each possible length, using only tokens that end at `ends`."""
        reached: dict[int, dict[int, list[int]]] = {0: {0: []}}
        for end in filter(None, ends):
            here = reached[end] = {}
            for start in range(max(0, end - _MAX_TOKEN_BYTES), end):
                if (token := self._ids.get(data[start:end])) is not None:
                    for length, tokens in reached.get(start, {}).items():
                        if length + 1 not in here:
                            here[length + 1] = [*tokens, token]
            reached = {at: found for at, found in reached.items() if at >= end - _MAX_TOKEN_BYTES}
        return reached.get(len(data), {})
