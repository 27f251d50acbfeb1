"""llama-server streams no id for a token that ends inside a character. Its text comes later."""

from collections.abc import Mapping
from typing import Self

from baton.runtime.grammars import Grammars
from baton.runtime.model_files.text_files import TextFiles

_MOST_TOKEN_BYTES = 64


class Speller:
    def __init__(self, spellings: Mapping[int, bytes]) -> None:
        """Special tokens are left out, as they are from the server's text."""
        self._spellings = spellings
        self._ids = {spelling: id_ for id_, spelling in spellings.items()}

    @classmethod
    def of(cls, files: TextFiles) -> Self:
        """Blocks."""
        vocabulary = Grammars(files).vocabulary()
        ordinary = (n for n in range(files.num_token_ids) if not vocabulary.is_special_token(n))
        return cls({id_: vocabulary.decode_bytes([id_]) for id_ in ordinary})

    def recover(self, text: str, last: int, count: int) -> list[int]:
        """Tokens that spell `text`. If they can, there are `count`, and they end with `last`."""
        data, tail = text.encode(), self._spellings.get(last, b"")
        if data.endswith(tail):
            return [*self._spell(data.removesuffix(tail), count - 1), last]
        return self._spell(data, count)  # The server has put U+FFFD for bytes that are no text.

    def _spell(self, data: bytes, count: int) -> list[int]:
        """The lost tokens all ended inside characters, so such a spelling is tried first."""
        cuts = [end for end in range(1, len(data)) if data[end] & 0xC0 == 0x80]
        ways = self._ways(data, [*cuts, len(data)]) or self._ways(data, [*range(1, len(data) + 1)])
        return ways[min(ways, key=lambda length: abs(length - count))] if ways else []

    def _ways(self, data: bytes, ends: list[int]) -> dict[int, list[int]]:
        """A spelling of each length that there is one of, by tokens that end at `ends`."""
        reached: dict[int, dict[int, list[int]]] = {0: {0: []}}
        for end in filter(None, ends):
            here = reached[end] = {}
            for start in range(max(0, end - _MOST_TOKEN_BYTES), end):
                if (token := self._ids.get(data[start:end])) is not None:
                    for length, tokens in reached.get(start, {}).items():
                        if length + 1 not in here:
                            here[length + 1] = [*tokens, token]
            reached = {at: ways for at, ways in reached.items() if at >= end - _MOST_TOKEN_BYTES}
        return reached.get(len(data), {})
