"""One reply's text, from an engine's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.frontend.text.output.deltas import DeltaExtras, OutputDelta, ReplyFinishReason
from baton.frontend.text.output.detokenizer import Detokenizer
from baton.frontend.text.output.logprobs import LogprobsBuffer
from baton.frontend.text.output.reasoning import ReasoningSplitter
from baton.frontend.text.output.stops import StopMatcher
from baton.frontend.text.output.tool_calls import ToolCallParser
from baton.runtime.requests import Output


@dataclass(slots=True)
class Refinements:
    """What only some replies go through."""

    echo: str = ""
    is_mute: bool = False  # No token was asked for. An engine makes one all the same.
    min_tokens: int = 0  # Stop strings count from then on.
    scorekeeper: LogprobsBuffer | None = None
    splitter: ReasoningSplitter | None = None
    parser: ToolCallParser | None = None
    begun_call: str = ""  # The start of a call, which the prompt ends in. It is returned whole.


class OutputProcessor:
    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], more: Refinements | None = None
    ) -> None:
        self.tokens: list[int] = []  # Up to the end of the reply. The engine may have run past it.
        self._detokenizer, self._stops, self._more = detokenizer, StopMatcher(stops), more
        self.num_reasoning_tokens = 0
        self._min_tokens = more.min_tokens if more else 0
        self._scorekeeper = more.scorekeeper if more else None

    @property
    def stop_string(self) -> str | None:
        """The one that ended it."""
        return self._stops.matched

    def push(self, output: Output) -> OutputDelta:
        if (more := self._more) is None:
            return self._decode(output)
        piece = OutputDelta("", "length") if more.is_mute else self._decode(output)
        piece.extras = extras = DeltaExtras()
        is_last = piece.finish_reason is not None
        if keeper := more.scorekeeper:
            extras.prompt_logprobs = keeper.of_prompt(output.scores.prompt if output.scores else ())
            extras.logprobs = keeper.release(len(piece.text))
            if is_last:
                extras.logprobs += keeper.finish(was_cut=self.stop_string is not None)
        if splitter := more.splitter:
            extras.reasoning, piece.text = splitter.push(piece.text)
            if extras.reasoning:
                self.num_reasoning_tokens = len(self.tokens)
            if is_last:
                reasoning, text = splitter.flush()
                extras.reasoning, piece.text = extras.reasoning + reasoning, piece.text + text
        if parser := more.parser:
            piece.text, extras.tool_calls = parser.push(more.begun_call + piece.text, is_last)
            more.begun_call = ""
            piece.finish_reason = _ending(parser, piece.finish_reason)
        piece.text, more.echo = more.echo + piece.text, ""
        return piece

    def _decode(self, output: Output) -> OutputDelta:
        text, stops, finish_reason = "", self._stops, output.finish_reason
        # The token that ends a text is counted, but is no part of it.
        shown = output.tokens[:-1] if finish_reason == "stop" else output.tokens
        tokens, first = self.tokens, len(self.tokens)
        for token in shown:
            new = self._detokenizer.push(token)
            if self._scorekeeper and output.scores:
                self._scorekeeper.add(token, output.scores.tokens[len(tokens) - first], len(new))
            tokens.append(token)
            text += stops.push(new) if len(tokens) > self._min_tokens else new
            if stops.matched:
                return OutputDelta(text, "stop")
        if not finish_reason:
            return OutputDelta(text)
        tokens += output.tokens[len(shown) :]
        text += stops.push(self._detokenizer.flush()) + stops.flush()
        return OutputDelta(text, "stop" if stops.matched else finish_reason)


def _ending(parser: ToolCallParser, reason: ReplyFinishReason | None) -> ReplyFinishReason | None:
    """A call that was cut short must not look as if it could be run."""
    are_whole = 0 < parser.num_begun == parser.num_ended
    return "tool_calls" if are_whole and (reason == "stop" or parser.is_done) else reason
