"""Separates `<think>...</think>` from the answer in streamed text."""

from typing import Literal

from baton.frontend.text.output.stops import partial_match

OPEN, CLOSE = "<think>", "</think>"

# Whether the model may open a reasoning block, or the prompt has already opened one.
ReasoningStart = Literal["possible", "begun"]


def start_after_prompt(prompt: str) -> ReasoningStart | None:
    """None if the prompt ends in `</think>`, which is how `enable_thinking: false` is rendered."""
    ending = prompt[-100:].rstrip()
    return "begun" if ending.endswith(OPEN) else None if ending.endswith(CLOSE) else "possible"


class ReasoningParser:
    """Only a block at the start of the reply is reasoning. Whitespace around it is dropped."""

    def __init__(self, start: ReasoningStart) -> None:
        self._state: ReasoningStart | Literal["thinking", "closed", "answering"] = start
        self._held = ""

    def push(self, chunk: str) -> tuple[str, str]:
        """Returns the new reasoning and the new answer text."""
        if self._state == "answering":
            return "", chunk
        text, self._held, reasoning = self._held + chunk, "", ""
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
            before, close, text = text.partition(CLOSE)
            undecided = "" if close else partial_match(before, CLOSE)
            reasoning = before.removesuffix(undecided).rstrip()
            if close:
                self._state = "closed"
            else:
                self._held = before[len(reasoning) :]
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answering"
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._state == "thinking" else ("", held)
