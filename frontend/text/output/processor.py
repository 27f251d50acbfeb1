"""Turns an engine's outputs for one sequence into the deltas that the client receives.

Tokens go through the detokenizer and the stop matcher. Then, if the request needs them, come
logprobs, the reasoning parser and the tool call parser.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.frontend.text.output.deltas import DeltaExtras, OutputDelta
from baton.frontend.text.output.detokenizer import Detokenizer
from baton.frontend.text.output.logprobs import LogprobsBuffer
from baton.frontend.text.output.reasoning import ReasoningParser
from baton.frontend.text.output.stops import StopMatcher
from baton.frontend.text.output.tool_calls import ToolCallParser
from baton.runtime.requests import Output


@dataclass(slots=True)
class OptionalStages:
    """The processing that only some requests need. A plain reply has none, and skips it all."""

    echo: str = ""  # The prompt's text, which goes in front of the first delta.
    is_prompt_only: bool = False  # `max_tokens` is 0, so the engine's one token is dropped.
    min_tokens: int = 0  # Stop strings are ignored in this many tokens.
    logprobs: LogprobsBuffer | None = None
    reasoning_parser: ReasoningParser | None = None
    tool_parser: ToolCallParser | None = None
    call_prefix: str = ""  # The unfinished call that ends the prompt. The reply has the whole call.


class OutputProcessor:
    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], stages: OptionalStages | None = None
    ) -> None:
        self.tokens: list[int] = []  # Without any that the engine generated after a stop string.
        self.num_reasoning_tokens = 0
        self._detokenizer, self._stops, self._stages = detokenizer, StopMatcher(stops), stages
        self._min_tokens = stages.min_tokens if stages else 0
        self._logprobs = stages.logprobs if stages else None

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stops.matched

    def push(self, output: Output) -> OutputDelta:
        """A delta with a finish reason is the last, even if the engine is still generating."""
        if (stages := self._stages) is None:
            return self._decode(output)
        delta = OutputDelta("", "length") if stages.is_prompt_only else self._decode(output)
        delta.extras = extras = DeltaExtras()
        is_last = delta.finish_reason is not None
        if logprobs := stages.logprobs:
            prompt_scores = output.scores.prompt if output.scores else ()
            extras.prompt_logprobs = logprobs.take_prompt(prompt_scores)
            extras.logprobs = logprobs.release(len(delta.text))
            if is_last:
                extras.logprobs += logprobs.finish(has_stop_string=self.stop_string is not None)
        if reasoning_parser := stages.reasoning_parser:
            extras.reasoning, delta.text = reasoning_parser.push(delta.text)
            if extras.reasoning:
                self.num_reasoning_tokens = len(self.tokens)
            if is_last:
                reasoning, text = reasoning_parser.flush()
                extras.reasoning, delta.text = extras.reasoning + reasoning, delta.text + text
        if parser := stages.tool_parser:
            delta.text, extras.tool_calls = parser.push(stages.call_prefix + delta.text, is_last)
            stages.call_prefix = ""
            # A truncated call must not look as if the client could run it.
            are_complete = 0 < parser.num_begun == parser.num_ended
            if are_complete and (delta.finish_reason == "stop" or parser.is_done):
                delta.finish_reason = "tool_calls"
        delta.text, stages.echo = stages.echo + delta.text, ""
        return delta

    def _decode(self, output: Output) -> OutputDelta:
        text, stops, finish_reason = "", self._stops, output.finish_reason
        # A stop token counts toward usage, but is not part of the text.
        visible = output.tokens[:-1] if finish_reason == "stop" else output.tokens
        tokens, first = self.tokens, len(self.tokens)
        for token in visible:
            new = self._detokenizer.push(token)
            if self._logprobs and output.scores:
                self._logprobs.add(token, output.scores.tokens[len(tokens) - first], len(new))
            tokens.append(token)
            text += stops.push(new) if len(tokens) > self._min_tokens else new
            if stops.matched:
                return OutputDelta(text, "stop")
        if not finish_reason:
            return OutputDelta(text)
        tokens += output.tokens[len(visible) :]
        text += stops.push(self._detokenizer.flush()) + stops.flush()
        return OutputDelta(text, "stop" if stops.matched else finish_reason)
