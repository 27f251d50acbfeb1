"""Chooses the inputs of each encoder step from all requests. It does no I/O."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.runtime.embeddings import EncoderInput


@dataclass(eq=False, slots=True)
class PendingInputs:
    """A request's inputs, and the indices of those that no step has taken yet."""

    inputs: Sequence[EncoderInput]
    remaining: list[int] = field(init=False)  # From the longest to the shortest.

    def __post_init__(self) -> None:
        self.remaining = sorted(range(len(self.inputs)), key=lambda i: -len(self.inputs[i].tokens))


class Batcher:
    """Takes inputs from requests round-robin, so that a large one never blocks a small one."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._queue: deque[PendingInputs] = deque()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, pending: PendingInputs) -> None:
        self._queue.append(pending)

    def remove(self, pending: PendingInputs) -> None:
        if pending.remaining:
            self._queue.remove(pending)

    def take(self) -> list[tuple[PendingInputs, int]]:
        """The next step's inputs, shortest first. An input larger than the budget runs alone."""
        taken: list[tuple[PendingInputs, int]] = []
        budget = self._step_tokens
        while self._queue:
            pending = self._queue[0]
            budget -= len(pending.inputs[pending.remaining[-1]].tokens)
            if budget < 0 and taken:
                break
            taken.append((self._queue.popleft(), pending.remaining.pop()))
            if pending.remaining:
                self._queue.append(pending)
        return sorted(taken, key=lambda each: len(each[0].inputs[each[1]].tokens))
