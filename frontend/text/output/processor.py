"""Turns an engine's outputs for one sequence into the deltas that the client receives.

Tokens go through the detokenizer and the stop matcher. Then, if the request needs them, come
logprobs, the reasoning parser and the tool call parser.
"""

from dataclasses import dataclass, field

from baton.frontend.text.output.deltas import DeltaExtras, OutputDelta
from baton.frontend.text.output.detokenizer import Detokenizer
from baton.frontend.text.output.logprobs import LogprobsBuffer
from baton.frontend.text.output.reasoning import ReasoningParser
from baton.frontend.text.output.stops import StopMatcher
from baton.frontend.text.output.tool_calls import ToolCallParser
from baton.runtime.requests import Output


@dataclass(slots=True, eq=False)
class OutputProcessor:
    detokenizer: Detokenizer
    stops: StopMatcher
    min_tokens: int = 0  # Stop strings are ignored in this many tokens.
    echo: str = ""  # The prompt's text, which goes in front of the first delta.
    is_prompt_only: bool = False  # `max_tokens` is 0, so the engine's one token is dropped.
    logprobs: LogprobsBuffer | None = None
    reasoning_parser: ReasoningParser | None = None
    tool_parser: ToolCallParser | None = None
    call_prefix: str = ""  # The unfinished call that ends the prompt. The reply has the whole call.
    tokens: list[int] = field(default_factory=list)  # The reply's, up to any stop string.
    num_reasoning_tokens: int = 0

    def push(self, output: Output) -> OutputDelta:
        """A delta with a finish reason is the last, even if the engine is still generating."""
        delta = OutputDelta("", "length") if self.is_prompt_only else self._decode(output)
        if self.logprobs or self.reasoning_parser or self.tool_parser:
            self._add_extras(delta, output)
        if self.echo:
            delta.text, self.echo = self.echo + delta.text, ""
        return delta

    def _add_extras(self, delta: OutputDelta, output: Output) -> None:
        delta.extras = extras = DeltaExtras()
        is_last = delta.finish_reason is not None
        if logprobs := self.logprobs:
            prompt_scores = output.scores.prompt if output.scores else ()
            extras.prompt_logprobs = logprobs.take_prompt(prompt_scores)
            extras.logprobs = logprobs.release(len(delta.text))
            if is_last:
                extras.logprobs += logprobs.finish(has_stop_string=self.stops.matched is not None)
        if self.reasoning_parser:
            extras.reasoning, delta.text = self.reasoning_parser.push(delta.text)
            if extras.reasoning:
                self.num_reasoning_tokens = len(self.tokens)
            if is_last:
                reasoning, text = self.reasoning_parser.flush()
                extras.reasoning, delta.text = extras.reasoning + reasoning, delta.text + text
        if parser := self.tool_parser:
            delta.text, extras.tool_calls = parser.push(self.call_prefix + delta.text, is_last)
            self.call_prefix = ""
            # A truncated call must not look as if the client could run it.
            are_complete = 0 < parser.num_begun == parser.num_ended
            if are_complete and (delta.finish_reason == "stop" or parser.is_done):
                delta.finish_reason = "tool_calls"

    def _decode(self, output: Output) -> OutputDelta:
        text, stops, finish_reason = "", self.stops, output.finish_reason
        # A stop token counts toward usage, but is not part of the text.
        visible = output.tokens[:-1] if finish_reason == "stop" else output.tokens
        tokens, first = self.tokens, len(self.tokens)
        for token in visible:
            new = self.detokenizer.push(token)
            if self.logprobs and output.scores:
                self.logprobs.add(token, output.scores.tokens[len(tokens) - first], len(new))
            tokens.append(token)
            text += stops.push(new) if len(tokens) > self.min_tokens else new
            if stops.matched:
                return OutputDelta(text, "stop")
        if not finish_reason:
            return OutputDelta(text)
        tokens += output.tokens[len(visible) :]
        text += stops.push(self.detokenizer.flush()) + stops.flush()
        return OutputDelta(text, "stop" if stops.matched else finish_reason)
