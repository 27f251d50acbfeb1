"""Made-up conversations and times of arrival. One seed always gives the same ones."""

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
    prompt_lengths: Sequence[int]  # As intended for each request, with its earlier turns.


@dataclass(frozen=True, slots=True)
class PromptGenerator:
    lexicon: Vocabulary
    seed: int

    def call(
        self, key: object, input_length: int, output_length: int, prefix: str = ""
    ) -> BenchRequest:
        """Calls of different keys share only `prefix`, which comes on top of `input_length`."""
        return BenchRequest(
            self.lexicon.spell(prefix + self._draw(key, input_length)), output_length
        )

    def random(self, count: int, input_length: int, output_length: int) -> Dataset:
        calls = [[self.call(n, input_length, output_length)] for n in range(count)]
        return Dataset(calls, [input_length] * count)

    def shared_prefix(
        self, count: int, input_length: int, output_length: int, prefix_length: int, prefixes: int
    ) -> Dataset:
        """Prefixes come equally often, but shuffled: a cycle could keep step with round-robin."""
        groups = [n % prefixes for n in range(count)]
        random.Random(self.seed).shuffle(groups)
        texts = {group: self._draw(("prefix", group), prefix_length) for group in set(groups)}
        own_length = input_length - prefix_length
        calls = [[self.call(n, own_length, output_length, texts[g])] for n, g in enumerate(groups)]
        return Dataset(calls, [input_length] * count)

    def multi_turn(self, count: int, input_length: int, output_length: int, turns: int) -> Dataset:
        """`count` requests in all, so the last conversation may be shorter."""
        calls = [self.call(n, input_length, output_length) for n in range(count)]
        return Dataset(
            [calls[start : start + turns] for start in range(0, count, turns)],
            [input_length + n % turns * (input_length + output_length) for n in range(count)],
        )

    def trace(self, requests: Sequence[RecordedRequest]) -> Dataset:
        calls = [[self._traced(n, request)] for n, request in enumerate(requests)]
        return Dataset(calls, [request.input_length for request in requests])

    def _traced(self, number: int, request: RecordedRequest) -> BenchRequest:
        rest, blocks = request.input_length, []
        for id_ in request.hash_ids if request.block_ids is None else request.block_ids:
            if size := min(rest, request.block_size):
                blocks.append(self._draw(("block", id_), size))
                rest -= size
        return self.call(number, rest, max(1, request.output_length), "".join(blocks))

    def _draw(self, key: object, num_tokens: int) -> str:
        return self.lexicon.draw(f"{self.seed} {key!r}", num_tokens)


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """The first comes at once."""
    rng = random.Random(seed)
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def recorded_arrivals(requests: Sequence[RecordedRequest], speedup: float) -> list[float]:
    return [(request.timestamp - requests[0].timestamp) / 1000 / speedup for request in requests]
