"""The seam under the engine: something that runs one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.kernels.layout import KvMemory
from baton.kernels.model import Span
from baton.runtime.requests import Sampling


@dataclass(frozen=True, slots=True)
class Draw:
    """All that the choice of a sequence's next token depends on, apart from the logits."""

    sampling: Sampling
    tokens: Sequence[int]
    num_prompt_tokens: int


@dataclass(frozen=True, slots=True)
class Step:
    spans: Sequence[Span]
    draws: Sequence[Draw]  # One for each span that wants logits, in order.


class Backend(Protocol):
    memory: KvMemory

    def run(self, step: Step) -> Sequence[int | None]:
        """Write the spans' KV, and give each draw's token, or None if its logits were not finite.

        Blocks, on the engine's thread.
        """
