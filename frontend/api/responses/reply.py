"""The replies of OpenAI's Responses API."""

import time
from collections.abc import Iterator, Sequence
from itertools import count

from baton.frontend.api import errors
from baton.frontend.api.block_reply import Block, BlockReply
from baton.frontend.api.openai.reply import describe_entries
from baton.frontend.api.responses.body import ResponsesBody
from baton.frontend.dispatch.generation import Generation
from baton.frontend.text.output.deltas import PositionLogprobs
from baton.frontend.text.request import Json
from baton.runtime.errors import BatonError

# Each kind's prefix for ids, and the stem of its events' names.
_NAMES = {
    "text": ("msg", "response.output_text"),
    "reasoning": ("rs", "response.reasoning_text"),
    "call": ("fc", "response.function_call_arguments"),
}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature"),
    *("tools", "top_p"),
}


class ResponsesReply(BlockReply):
    def __init__(self, generation: Generation, body: ResponsesBody) -> None:
        super().__init__(generation, body)
        self._numbers, self._created = count(), int(time.time())
        form = body.text.format
        shown = None if form.type == "json_schema" else {"type"}
        self._echo = body.model_dump(include=_ECHOED)
        choice = body.tool_choice
        self._echo["tool_choice"] = choice if isinstance(choice, str) else choice.model_dump()
        self._echo["text"] = {
            "format": form.model_dump(by_alias=True, include=shown, exclude_none=True)
        }

    def result(self) -> Json:
        is_cut = self._ending == "length"
        return {
            "id": f"resp_{self._generation.id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": "incomplete" if is_cut else "completed" if self._ending else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "store": False,
            "output": [self._item(block, is_done=True) for block in self._blocks],
            "usage": self._usage() if self._ending else None,
            **self._echo,
        }

    def write(self, content: Json) -> str:
        return super().write(content | {"sequence_number": next(self._numbers)})

    def opening(self) -> str:
        names = "response.created", "response.in_progress"
        return "".join(self.write({"type": name, "response": self.result()}) for name in names)

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, is_done=False)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {
                "type": "response.content_part.added",
                **self._place(block),
                "part": _part(block),
            }

    def grown(self, block: Block, text: str, entries: Sequence[PositionLogprobs]) -> Json:
        content = {"type": f"{_NAMES[block.kind][1]}.delta", **self._place(block), "delta": text}
        return content | _logprobs(block, entries)

    def closed(self, block: Block) -> Iterator[Json]:
        done = {"type": f"{_NAMES[block.kind][1]}.done", **self._place(block)}
        if block.kind == "call":
            yield done | {"name": block.name, "arguments": block.text}
        else:
            yield done | {"text": block.text} | _logprobs(block, block.entries)
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        item = self._item(block, is_done=True)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def closing(self) -> str:
        response = self.result()
        return self.write({"type": f"response.{response['status']}", "response": response})

    def failure(self, error: BatonError) -> str:
        """The key `error` is what makes the official client raise."""
        detail = errors.describe(error)[1].error.model_dump()
        return self.write(detail | {"type": "error", "error": detail})

    def _id(self, block: Block) -> str:
        return f"{_NAMES[block.kind][0]}_{self._generation.id}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, is_done: bool) -> Json:
        status = "completed" if block.is_whole else "incomplete" if is_done else "in_progress"
        item = {"id": self._id(block), "status": status}
        if block.kind == "call":
            call_id = f"call_{self._generation.id}_{block.index}"
            call = {"call_id": call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _usage(self) -> Json:
        usage, reply = self._generation.usage(), self._generation.jobs[0].processor
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": reply.num_reasoning_tokens},
            "total_tokens": usage.prompt + usage.generated,
        }


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    part = {"type": "output_text", "text": block.text, "annotations": []}
    return part | _logprobs(block, block.entries)


def _logprobs(block: Block, entries: Sequence[PositionLogprobs]) -> Json:
    return {"logprobs": describe_entries(entries)} if block.kind == "text" else {}
