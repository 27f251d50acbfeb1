"""What made-up prompts are made of."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from baton.runtime.errors import ModelError

_WORDS = """
    air area back ball bank bed book box car case city class day door end eye face fact field fire
    fish floor food form game gold ground group hand head heart home hour house idea key land light
    line list map mind money month music name night note page paper part place plan point power rain
    river road rock room school sea ship side song star state story street sun table team time town
    tree voice wall war water way week wind word work world year
"""
_FEWEST_WORDS = 4


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """Pieces of one token each. Draws are joined as strings, and `spell` makes that a prompt."""

    description: str
    pieces: Sequence[str]
    spell: Callable[[str], str | Sequence[int]] = str

    def draw(self, key: str, num_tokens: int) -> str:
        """With one key, a shorter draw is a prefix of a longer one."""
        return "".join(random.Random(key).choices(self.pieces, k=num_tokens))


# Every vocabulary has these ids. In the usual ones they are printable ASCII, so replies tend to be
# valid UTF-8. As bytes, the prompts of a long trace fit in memory.
TOKEN_IDS = Vocabulary("token ids", [chr(token) for token in range(36, 94)], str.encode)
COMMON_WORDS = Vocabulary("words of about one token each", [f" {word}" for word in _WORDS.split()])


def single_token_words(tokenizer: Tokenizer) -> Vocabulary:
    """The words that are one token after a space."""

    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    matches = (re.fullmatch("[Ġ▁ ]([a-z]+)", token) for token in tokenizer.get_vocab())
    candidates, alone = sorted(match[1] for match in matches if match), length("a")
    words = [f" {word}" for word in candidates if length(f"a {word} {word}") == alone + 2]
    if len(words) < _FEWEST_WORDS:
        raise ModelError("the tokenizer has too few words of one token; leave out --tokenizer")
    adds_space = length(words[0]) > 1  # As SentencePiece does, before the first word.
    return Vocabulary("words of one token each", words, str.lstrip if adds_space else str)
