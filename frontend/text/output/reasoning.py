"""Taking a model's reasoning apart from its answer, however the text was cut into pieces."""

from typing import Literal

from baton.frontend.text.output.stops import partial_match

OPEN, CLOSE = "<think>", "</think>"

Thinking = Literal["possible", "begun"]


def thinking_after(prompt: str) -> Thinking | None:
    """Where a rendered prompt leaves a model that can reason."""
    ending = prompt[-100:].rstrip()
    return "begun" if ending.endswith(OPEN) else None if ending.endswith(CLOSE) else "possible"


class ReasoningSplitter:
    """Only a reply's opening can be reasoning. Blank space around it is dropped."""

    def __init__(self, thinking: Thinking) -> None:
        self._state: Thinking | Literal["thinking", "closed", "answering"] = thinking
        self._held = ""

    def push(self, piece: str) -> tuple[str, str]:
        """More of the reasoning, and more of the answer."""
        if self._state == "answering":
            return "", piece
        text, self._held, reasoning = self._held + piece, "", ""
        if self._state == "possible":
            if text.lstrip().startswith(OPEN):
                self._state, text = "begun", text.lstrip().removeprefix(OPEN)
            elif OPEN.startswith(text.lstrip()):
                self._held, text = text, ""
            else:
                self._state = "answering"
        if self._state == "begun" and (text := text.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            before, mark, text = text.partition(CLOSE)
            reasoning = before[: len(before) - (not mark and len(partial_match(before, CLOSE)))]
            reasoning = reasoning.rstrip()
            if mark:
                self._state = "closed"
            else:
                self._held = before[len(reasoning) :]
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answering"
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._state == "thinking" else ("", held)
