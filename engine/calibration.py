"""The dummy steps that a worker times as it starts, from which its first `Timing` is fitted."""

from itertools import product
from random import Random

from baton.engine.backend import SamplingInput, Step
from baton.kernels.layout import BlockMemory
from baton.kernels.pages import PageCounts, PrivateCache
from baton.runtime.requests import Sampling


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
