"""The replies of Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from pydantic_core import from_json

from baton.frontend.api import errors
from baton.frontend.api.block_reply import Block, BlockReply
from baton.frontend.text.output.deltas import PositionLogprobs
from baton.frontend.text.request import Json
from baton.runtime.errors import BatonError

_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def result(self) -> Json:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [self._content(block) for block in self._blocks],
            **self._stop(),
            "usage": self._usage(),
        }

    def opening(self) -> str:
        return self.write({"type": "message_start", "message": self.result()})

    def opened(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grown(self, block: Block, text: str, entries: Sequence[PositionLogprobs]) -> Json:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.write(delta) + self.write({"type": "message_stop"})

    def failure(self, error: BatonError) -> str:
        return self.write(errors.as_anthropic(*errors.describe(error)))

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        arguments = None
        with suppress(ValueError):  # A call that was cut short has what could be read of them.
            arguments = from_json(block.text, allow_inf_nan=False, allow_partial=True)
        return {
            "type": "tool_use",
            "id": f"toolu_{self._generation.id}_{block.index}",
            "name": block.name,
            "input": arguments if isinstance(arguments, dict) else {},
        }

    def _stop(self) -> Json:
        matched = self._generation.jobs[0].processor.stop_string if self._ending == "stop" else None
        reason = "stop_sequence" if matched else _STOP_REASONS[self._ending]
        return {"stop_reason": reason, "stop_sequence": matched}

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }
