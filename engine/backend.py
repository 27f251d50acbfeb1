"""The `Backend` protocol, which runs one step, and the `Step` that the scheduler gives it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from baton.engine.ranks.rank_group import RankGroup
from baton.engine.sampling.logits_processor import LogitsProcessor
from baton.kernels.layout import BlockMemory, KvLayout
from baton.kernels.model import ScheduledChunk
from baton.runtime.requests import Sampling
from baton.runtime.thinking import BudgetEnforcer
from baton.runtime.timing import StepWork

# For each sampling input, the accepted proposals and then one more token. That one is None if its
# logits were not finite.
Sampled = Sequence[Sequence[int | None]]
# For each of a sequence's latest tokens, by its index: the final hidden state that it was sampled
# from, in fp32. It stays empty unless the worker has a prediction head.
HiddenStates = dict[int, bytes]


@dataclass(slots=True)  # Not frozen, for the same reason as `ScheduledChunk`.
class SamplingInput:
    """Everything besides the logits that decides a sequence's next token."""

    sampling: Sampling
    tokens: Sequence[int]
    num_prompt_tokens: int
    logits_processor: LogitsProcessor | None = None
    proposals: Sequence[int] = ()  # Guesses that follow `tokens`. Each has a row of logits too.
    hidden_states: HiddenStates | None = None  # The back end adds those of the new tokens.
    budget_enforcer: BudgetEnforcer | None = None
    # The same in each step of a sequence, and in no other's. It lets a GPU keep its token counts.
    sequence_number: int | None = None

    def accept(self, sampled: int) -> int:
        """Returns the next token, which is `sampled` unless a thinking budget forces another."""
        token = sampled
        if enforcer := self.budget_enforcer:
            forced = enforcer.forced_token(self.tokens, self.num_prompt_tokens)
            token = sampled if forced is None else forced
        if self.logits_processor:
            self.logits_processor.accept_token(token)
        return token

    def after_proposal(self) -> "SamplingInput":
        """The input for the next position, once the first proposal has been accepted."""
        tokens = [*self.tokens, self.proposals[0]]
        return replace(self, tokens=tokens, proposals=self.proposals[1:])


@dataclass(frozen=True, slots=True)
class Step:
    chunks: Sequence[ScheduledChunk]
    sampling_inputs: Sequence[SamplingInput]  # One for each chunk that wants logits, in order.
    # For requests that want prompt logprobs, by the index of their chunk.
    prompt_scorers: Mapping[int, LogitsProcessor] = field(default_factory=dict)
    # The next step's chunks, if its forward pass is to be queued behind this step's sampling.
    following: Sequence[ScheduledChunk] = ()
    is_queued: bool = False  # Whether its chunks were the last step's `following`.
    # By index, the chunks of sequences that have stopped since then. They have no sampling inputs.
    wasted: Collection[int] = ()

    def work(self) -> StepWork:
        num_tokens = num_attended = num_context = 0
        for chunk in self.chunks:
            count = len(chunk.tokens)
            num_tokens += count
            num_attended += count * chunk.start + count * (count + 1) // 2
            num_context += chunk.start + count
        return StepWork(num_tokens, num_attended, num_context)


def explain_not_finite(layout: KvLayout) -> str:
    """The error of a request whose logits are not finite."""
    if layout.dtype != "float16":
        return "the logits are not finite; check the weights and --dtype"
    return (
        "the logits are not finite, most likely because a key or a value exceeds 65,504, the most "
        "that a float16 KV cache holds; give the workers --kv-cache-dtype bfloat16"
    )


class Backend(Protocol):
    ranks: RankGroup
    expert_share: float  # The share of a layer's experts that one token uses. 0 if there are none.
    runs_ahead: bool  # Whether a step may have `following` chunks.
    waited_ms: float  # How long the last `run` waited for its device, once it had queued all.

    @property
    def memory(self) -> BlockMemory:
        """The KV blocks that this process holds."""

    @property
    def progress(self) -> int:
        """A counter that rises during a step, unless the step hangs. Any thread may read it."""

    def calibrate(self) -> list[tuple[StepWork, float]]:
        """Run the calibration steps, and return the time of each in ms. No block may be in use."""

    def run(self, step: Step) -> Sampled:
        """Write the chunks' KV, and sample. The call blocks, so it runs on the step thread.

        The caller must first send the step to the other ranks with `broadcast_step`.
        """
