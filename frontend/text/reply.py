"""One reply's text, from an engine's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.frontend.text.detokenizer import Detokenizer
from baton.frontend.text.stops import StopMatcher
from baton.runtime.requests import FinishReason, Output


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    finish_reason: FinishReason | None = None


class ReplyText:
    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self.tokens: list[int] = []  # Up to the end of the reply. The engine may have run past it.
        self._detokenizer = detokenizer
        self._stops = StopMatcher(stops)

    def push(self, output: Output) -> Piece:
        text = ""
        for count, token in enumerate(output.tokens, start=1):
            self.tokens.append(token)
            if output.finish_reason == "stop" and count == len(output.tokens):
                break  # The token that ends a text is counted, but is no part of it.
            text += self._stops.push(self._detokenizer.push(token))
            if self._stops.matched:
                return Piece(text, "stop")
        if output.finish_reason:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        return Piece(text, "stop" if self._stops.matched else output.finish_reason)
