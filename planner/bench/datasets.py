"""Generates synthetic prompts and arrival times. The same seed always gives the same ones.

There is a generator for each `--workload`: `random` prompts share nothing, `shared-prefix` prompts
start with one of a few prefixes, `multi-turn` prompts include the earlier turns and the server's
real replies, and `trace` prompts have the lengths and shared blocks of a traffic trace. The
server adds its BOS or chat template to text, so reported lengths come from its own usage.
"""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tokenizers import Tokenizer

from baton.planner.bench.client import BenchRequest, Prompt
from baton.planner.bench.load import Conversation
from baton.runtime.errors import ModelError
from baton.runtime.traffic_trace import RecordedRequest, TrafficTrace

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
    to_prompt: Callable[[str], Prompt] = str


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


@dataclass(frozen=True, slots=True)
class Dataset:
    conversations: Sequence[Conversation]
    prompt_lengths: Sequence[int]  # Each request's intended length, including its earlier turns.


@dataclass(frozen=True, slots=True)
class PromptGenerator:
    vocabulary: Vocabulary
    seed: int

    def request(
        self, key: object, input_length: int, output_length: int, prefix: str = ""
    ) -> BenchRequest:
        """Prompts with different keys share only `prefix`, which adds to `input_length`."""
        prompt = self.vocabulary.to_prompt(prefix + self._sample(key, input_length))
        return BenchRequest(prompt, output_length)

    def random(self, count: int, input_length: int, output_length: int) -> Dataset:
        requests = [[self.request(n, input_length, output_length)] for n in range(count)]
        return Dataset(requests, [input_length] * count)

    def shared_prefix(
        self, count: int, input_length: int, output_length: int, prefix_length: int, prefixes: int
    ) -> Dataset:
        """Prefixes are shuffled, since a fixed cycle could line up with round-robin routing."""
        groups = [n % prefixes for n in range(count)]
        random.Random(self.seed).shuffle(groups)
        texts = {group: self._sample(("prefix", group), prefix_length) for group in set(groups)}
        rest = input_length - prefix_length
        requests = [[self.request(n, rest, output_length, texts[g])] for n, g in enumerate(groups)]
        return Dataset(requests, [input_length] * count)

    def multi_turn(self, count: int, input_length: int, output_length: int, turns: int) -> Dataset:
        """`count` is the total number of requests, so the last conversation may be shorter."""
        requests = [self.request(n, input_length, output_length) for n in range(count)]
        return Dataset(
            [requests[start : start + turns] for start in range(0, count, turns)],
            [input_length + n % turns * (input_length + output_length) for n in range(count)],
        )

    def from_traffic_trace(self, traffic: TrafficTrace) -> Dataset:
        requests = [[self._request_like(n, recorded)] for n, recorded in enumerate(traffic)]
        return Dataset(requests, [recorded.input_length for recorded in traffic])

    def _request_like(self, number: int, recorded: RecordedRequest) -> BenchRequest:
        rest, blocks = recorded.input_length, []
        for id_ in recorded.hash_ids if recorded.block_ids is None else recorded.block_ids:
            if size := min(rest, recorded.block_size):
                blocks.append(self._sample(("block", id_), size))
                rest -= size
        return self.request(number, rest, max(1, recorded.output_length), "".join(blocks))

    def _sample(self, key: object, num_tokens: int) -> str:
        """For the same key, a shorter sample is a prefix of a longer one."""
        rng = random.Random(f"{self.seed} {key!r}")
        return "".join(rng.choices(self.vocabulary.tokens, k=num_tokens))


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Arrival times in seconds, starting at 0."""
    rng = random.Random(seed)
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def recorded_arrivals(traffic: TrafficTrace, speedup: float) -> list[float]:
    return [(recorded.timestamp - traffic[0].timestamp) / 1000 / speedup for recorded in traffic]
