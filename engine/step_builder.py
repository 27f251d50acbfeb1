"""Turns the scheduler's choice of sequences into the `Step` that a back end runs."""

from collections.abc import Mapping

from baton.engine.backend import SamplingInput, Step
from baton.engine.cache.manager import CacheManager
from baton.engine.sequence import Sequence
from baton.kernels.model import ScheduledChunk

Counts = Mapping[Sequence, int]
Proposals = Mapping[Sequence, list[int]]


def build_step(counts: Counts, proposals: Proposals, cache: CacheManager) -> Step:
    """Each sequence computes its next `counts[sequence]` tokens, and then any proposals."""
    step = _forward_pass(counts, proposals, {}, {}, cache)
    return Step(step.chunks, sampling_inputs(counts, proposals), step.prompt_scorers)


def build_following_step(
    counts: Counts, in_flight: Counts, token_sources: Counts, cache: CacheManager
) -> Step:
    """Each sequence goes on from its tokens `in_flight`. The step lacks its sampling inputs."""
    return _forward_pass(counts, {}, in_flight, token_sources, cache)


def sampling_inputs(counts: Counts, proposals: Proposals) -> list[SamplingInput]:
    return [
        SamplingInput(
            request.sampling,
            sequence.tokens,
            len(request.prompt),
            sequence.logits_processor,
            proposals.get(sequence, ()),
            sequence.hidden_states,
            sequence.budget_enforcer,
            sequence.number,
        )
        for sequence, num_tokens in counts.items()
        if (request := sequence.request) and num_tokens == sequence.num_uncomputed
    ]


def _forward_pass(
    counts: Counts,
    proposals: Proposals,
    in_flight: Counts,
    token_sources: Counts,
    cache: CacheManager,
) -> Step:
    chunks, prompt_scorers = list[ScheduledChunk](), {}
    for sequence, num_tokens in counts.items():
        start = sequence.num_computed + in_flight.get(sequence, 0)
        if (source := token_sources.get(sequence)) is not None:
            chunk = ScheduledChunk([0], start, sequence.blocks, True, token_source=source)
        else:
            end, guesses = start + num_tokens, proposals.get(sequence, [])
            if (processor := sequence.logits_processor) and processor.scores_prompt:
                prompt_scorers[len(chunks)] = processor
            wants_logits = bool(sequence.request) and end == len(sequence.tokens)
            wants_all = bool(guesses) or len(chunks) in prompt_scorers
            tokens = sequence.tokens[start:end] + guesses
            chunk = ScheduledChunk(tokens, start, sequence.blocks, wants_logits, wants_all)
        cache.locate(sequence, chunk, num_tokens)
        chunks.append(chunk)
    return Step(chunks, [], prompt_scorers)
