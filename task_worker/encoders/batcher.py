"""Choosing the inputs of each step, from all requests. No I/O."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.runtime.embeddings import EncoderInput


@dataclass(eq=False, slots=True)
class PendingInputs:
    """A request's inputs, and which of them are yet to be taken."""

    inputs: Sequence[EncoderInput]
    left: list[int] = field(init=False)  # From the longest to the shortest.

    def __post_init__(self) -> None:
        self.left = sorted(range(len(self.inputs)), key=lambda i: -len(self.inputs[i].tokens))


class Batcher:
    """Requests take turns, an input at a time, so that a large one holds up no small one."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._turns: deque[PendingInputs] = deque()

    def __bool__(self) -> bool:
        return bool(self._turns)

    def add(self, ticket: PendingInputs) -> None:
        self._turns.append(ticket)

    def remove(self, ticket: PendingInputs) -> None:
        if ticket.left:
            self._turns.remove(ticket)

    def take(self) -> list[tuple[PendingInputs, int]]:
        """Inputs by their indices, shortest first. One that is over the budget goes alone."""
        taken: list[tuple[PendingInputs, int]] = []
        room = self._step_tokens
        while self._turns:
            ticket = self._turns[0]
            room -= len(ticket.inputs[ticket.left[-1]].tokens)
            if room < 0 and taken:
                break
            taken.append((self._turns.popleft(), ticket.left.pop()))
            if ticket.left:
                self._turns.append(ticket)
        return sorted(taken, key=lambda each: len(each[0].inputs[each[1]].tokens))
