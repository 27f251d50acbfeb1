"""The seam under the engine: something that runs one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Protocol

from baton.engine.ranks.rank_group import RankGroup
from baton.engine.sampling.logits_processor import LogitsProcessor
from baton.kernels.layout import BlockMemory
from baton.kernels.model import ScheduledChunk
from baton.runtime.requests import Sampling
from baton.runtime.timing import StepWork


@dataclass(frozen=True, slots=True)
class SamplingInput:
    """All that the choice of a sequence's next token depends on, apart from the logits."""

    sampling: Sampling
    tokens: Sequence[int]
    num_prompt_tokens: int
    logits_processor: LogitsProcessor | None = None


@dataclass(frozen=True, slots=True)
class Step:
    chunks: Sequence[ScheduledChunk]
    sampling_inputs: Sequence[SamplingInput]  # One for each span that wants logits, in order.
    prompt_scorers: Mapping[int, LogitsProcessor] = field(
        default_factory=dict
    )  # By span, if it wants all logits.

    def work(self) -> StepWork:
        num_tokens = num_attended = num_context = 0
        for span in self.chunks:
            count = len(span.tokens)
            num_tokens += count
            num_attended += count * span.start + count * (count + 1) // 2
            num_context += span.start + count
        return StepWork(num_tokens, num_attended, num_context)


def calibration_steps(memory: BlockMemory, max_positions: int = 2**30) -> list[Step]:
    """Short and long, early and late in a sequence. A few blocks stand for all of its blocks."""
    steps, many = [], min(48, max_positions)
    late = min(1024, max_positions - many)
    for count, start in product((1, many), sorted({0, late})):
        num_blocks = (start + count) // memory.layout.block_size + 1
        blocks = [index % min(memory.num_blocks, 8) for index in range(num_blocks)]
        draw = SamplingInput(Sampling(temperature=0), [0], 1)
        steps.append(Step([ScheduledChunk([0] * count, start, blocks, wants_logits=True)], [draw]))
    return steps


class Backend(Protocol):
    ranks: RankGroup

    @property
    def memory(self) -> BlockMemory:
        """This process's part of the pool."""

    @property
    def progress(self) -> int:
        """A count that rises within a step, which tells a long one from a hang. For any thread."""

    def calibrate(self) -> list[tuple[StepWork, float]]:
        """A few steps of unlike shapes, with their milliseconds. Call while no block is in use."""

    def run(self, step: Step) -> Sequence[int | None]:
        """Write the spans' KV, and give each draw's token, or None if its logits were not finite.

        Blocks, on the engine's thread. The crew must have been told of the step.
        """
