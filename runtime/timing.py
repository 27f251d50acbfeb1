"""How long a step takes."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepTiming:
    base_ms: float  # Reading the weights, whatever the batch.
    token_ms: float  # The matrix products of one token.
    attention_ms: float  # One token attending to one position.

    def step_ms(self, num_tokens: int, num_attended: int) -> float:
        return self.base_ms + self.token_ms * num_tokens + self.attention_ms * num_attended


def count_attended(start: int, num_tokens: int) -> int:
    """The positions that `num_tokens` consecutive tokens from `start` attend to, in all."""
    return num_tokens * start + num_tokens * (num_tokens + 1) // 2
