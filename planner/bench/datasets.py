"""Generates synthetic prompts and arrival times. The same seed always gives the same ones.

There is a generator for each `--workload`: `random` prompts share nothing, `shared-prefix` prompts
start with one of a few prefixes, `multi-turn` prompts include the earlier turns and the server's
real replies, and `trace` prompts have the lengths and shared blocks of a traffic trace.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from baton.planner.bench.load import BenchRequest, Conversation
from baton.planner.bench.vocabulary import Vocabulary
from baton.runtime.traffic_trace import RecordedRequest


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
        return BenchRequest(
            self.vocabulary.to_prompt(prefix + self._sample(key, input_length)), output_length
        )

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
        own_length = input_length - prefix_length
        requests = [
            [self.request(n, own_length, output_length, texts[g])] for n, g in enumerate(groups)
        ]
        return Dataset(requests, [input_length] * count)

    def multi_turn(self, count: int, input_length: int, output_length: int, turns: int) -> Dataset:
        """`count` is the total number of requests, so the last conversation may be shorter."""
        requests = [self.request(n, input_length, output_length) for n in range(count)]
        return Dataset(
            [requests[start : start + turns] for start in range(0, count, turns)],
            [input_length + n % turns * (input_length + output_length) for n in range(count)],
        )

    def from_traffic_trace(self, traffic: Sequence[RecordedRequest]) -> Dataset:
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
        return self.vocabulary.sample(f"{self.seed} {key!r}", num_tokens)


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Arrival times in seconds, starting at 0."""
    rng = random.Random(seed)
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def recorded_arrivals(traffic: Sequence[RecordedRequest], speedup: float) -> list[float]:
    return [(recorded.timestamp - traffic[0].timestamp) / 1000 / speedup for recorded in traffic]
