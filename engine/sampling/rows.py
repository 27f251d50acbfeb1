"""What the host's sampler and the device's both know of a step's rows of logits."""

import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from baton.engine.backend import SamplingInput, Step
from baton.engine.sampling.logits_processor import LogitsProcessor
from baton.kernels.sampling import GREEDY, RowSampling

_GREEDY_BELOW = 1e-5
_pack_key = struct.Struct("<3Q").pack


class ScoredChunk(NamedTuple):
    """A chunk of a prompt that has a row of logits for each token, for prompt logprobs."""

    processor: LogitsProcessor
    rows: range
    start: int  # The position of its first token.


class LogitRows(NamedTuple):
    """What the rows are for, in a step that does not sample from all of them."""

    sampled: Sequence[int]
    scored: Sequence[ScoredChunk]

    @classmethod
    def of(cls, step: Step) -> "LogitRows | None":
        if not (step.prompt_scorers or step.wasted):
            return None
        sampled, scored, end = list[int](), list[ScoredChunk](), 0
        for index, chunk in enumerate(step.chunks):
            first, end = end, end + chunk.num_logit_rows
            if index in step.wasted:
                continue
            if scorer := step.prompt_scorers.get(index):
                scored.append(ScoredChunk(scorer, range(first, end), chunk.start))
                first = end - chunk.wants_logits
            sampled += range(first, end)
        return cls(sampled, scored)


def random_key(inputs: SamplingInput, num_guesses: int = 0) -> int:
    """64 bits that depend only on the seed, the choice and the position."""
    sampling = inputs.sampling
    key = _pack_key(sampling.seed, sampling.choice, len(inputs.tokens) + num_guesses)
    return int.from_bytes(blake2b(key, digest_size=8).digest(), "little")


def row_sampling(inputs: SamplingInput, num_guesses: int = 0) -> RowSampling:
    """The options for the token after the first `num_guesses` proposals."""
    sampling = inputs.sampling
    if sampling.temperature < _GREEDY_BELOW:
        return GREEDY
    key = random_key(inputs, num_guesses)
    return RowSampling(key, sampling.temperature, sampling.top_p, sampling.min_p, sampling.top_k)
