"""The vocabularies that synthetic prompts are sampled from.

Token ids give prompts of an exact length, and are the default. Chats and `--text` use common
English words, of about one token each. `--tokenizer` picks words of exactly one token. The server
adds its BOS or chat template to text, so reported lengths always come from its own usage.
"""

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
_MIN_WORDS = 4


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """Strings of one token each. `to_prompt` turns a concatenation of them into a prompt."""

    description: str
    tokens: Sequence[str]
    to_prompt: Callable[[str], str | Sequence[int]] = str

    def sample(self, key: str, num_tokens: int) -> str:
        """For the same key, a shorter sample is a prefix of a longer one."""
        return "".join(random.Random(key).choices(self.tokens, k=num_tokens))


# Every model has these ids. In most they are printable ASCII, so replies tend to be valid UTF-8.
# Each id is stored as one byte, so that the prompts of a long traffic trace fit in memory.
TOKEN_IDS = Vocabulary("token ids", [chr(token) for token in range(36, 94)], str.encode)
COMMON_WORDS = Vocabulary("words of about one token each", [f" {word}" for word in _WORDS.split()])


def single_token_words(tokenizer: Tokenizer) -> Vocabulary:
    """Find the lowercase words that `tokenizer` encodes as one token after a space."""

    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    matches = (re.fullmatch("[Ġ▁ ]([a-z]+)", token) for token in tokenizer.get_vocab())
    candidates, base_length = sorted(match[1] for match in matches if match), length("a")
    words = [f" {word}" for word in candidates if length(f"a {word} {word}") == base_length + 2]
    if len(words) < _MIN_WORDS:
        raise ModelError("the tokenizer has too few words of one token; leave out --tokenizer")
    adds_space = length(words[0]) > 1  # SentencePiece adds a space before the first word.
    return Vocabulary("words of one token each", words, str.lstrip if adds_space else str)
