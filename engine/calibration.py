"""The dummy steps that a worker times as it starts, from which its first `Timing` is fitted."""

from itertools import product
from random import Random
from typing import NamedTuple

from baton.engine.backend import SamplingInput, Step
from baton.kernels.layout import BlockMemory
from baton.kernels.pages import PageCounts, PrivateCache
from baton.runtime.requests import Sampling

_LONG_CONTEXT, _TYPICAL_CONTEXT, _LONG_PROMPT = 16_384, 1024, 2048


class StepLimits(NamedTuple):
    num_seqs: int
    num_tokens: int


def calibration_steps(
    memory: BlockMemory,
    max_positions: int = 2**30,
    num_token_ids: int = 1,
    has_experts: bool = False,
    counts: PageCounts | None = None,
) -> list[Step]:
    """Dummy steps to time at start-up: short and long, early and late in a sequence."""
    steps, num_long = [], min(48, max_positions)
    late = min(1024, max_positions - num_long)
    shapes = list(product((1, num_long), sorted({0, late})))
    if has_experts:  # Their cost levels off somewhere in between.
        shapes += [(min(count, num_long), 0) for count in (4, 16)]
    # Equal tokens would choose the same few experts. Low ids are the tokens of ordinary text.
    rng, common_ids = Random(0), range(min(num_token_ids, 8192))
    counts, size = counts or PageCounts.of(memory.layout), memory.layout.block_size
    num_reused = min(memory.num_blocks, counts.for_private(8)) - counts.state
    for count, start in shapes:
        indices = range(counts.for_private((start + count) // size + 1))
        pages = [*range(counts.state), *(counts.state + n % num_reused for n in indices)]
        greedy, tokens = (
            SamplingInput(Sampling(temperature=0), [0], 1),
            rng.choices(common_ids, k=count),
        )
        chunk = PrivateCache(counts, size, pages).chunk(tokens, start, wants_logits=True)
        steps.append(Step([chunk], [greedy]))
    return steps


def gpu_calibration_steps(
    memory: BlockMemory,
    limits: StepLimits,
    max_positions: int,
    num_token_ids: int,
    counts: PageCounts,
) -> list[Step]:
    """Steps of the sizes that are served. In smaller ones, a GPU shows only its fixed cost.

    Each sequence has pages of its own, so that KV is read from memory and not from a cache.
    """
    size, most = memory.layout.block_size, min(limits)
    prompt = min(_LONG_PROMPT, limits.num_tokens)
    shapes = [  # Of each: the sequences, their new tokens, and the tokens before those.
        (1, 1, 0),
        (1, 1, _LONG_CONTEXT),
        *((min(num_seqs, most), 1, _TYPICAL_CONTEXT) for num_seqs in (4, 16, 64, most)),
        (most, 1, size),
        *((1, min(count, prompt), 0) for count in (16, 128, 512, prompt)),
        (1, prompt // 2 or 1, _LONG_CONTEXT),
        (min(limits.num_tokens // prompt, most), prompt, 0),
    ]
    pool_blocks = (memory.num_blocks - counts.state) // (1 + counts.window_block)
    longest = min(max_positions, pool_blocks * size)
    rng, common_ids = Random(0), range(min(num_token_ids, 8192))
    fitted = {}
    for num_seqs, count, start in shapes:
        end = min(start + count, longest)
        num_pages = counts.for_private(-(-end // size))
        fitted[min(num_seqs, memory.num_blocks // num_pages), min(count, end), end] = num_pages
    steps = []
    for (num_seqs, count, end), num_pages in fitted.items():
        chunks = [
            PrivateCache(counts, size, range(first, first + num_pages)).chunk(
                rng.choices(common_ids, k=count), end - count, wants_logits=True
            )
            for first in range(0, num_seqs * num_pages, num_pages)
        ]
        steps.append(Step(chunks, [SamplingInput(Sampling(top_p=0.9), [0], 1)] * num_seqs))
    return steps
