"""The replies of OpenAI's chat and completions."""

import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from json.encoder import encode_basestring_ascii
from typing import ClassVar

from baton.frontend.api import errors
from baton.frontend.api.openai.body import ChatBody, CompletionBody
from baton.frontend.api.reply import Reply, event
from baton.frontend.dispatch.generation import Generation
from baton.frontend.text.output.deltas import (
    ChoiceOutput,
    DeltaExtras,
    OutputDelta,
    PositionLogprobs,
    TokenLogprob,
    ToolCallDelta,
    join_deltas,
)
from baton.frontend.text.request import Json
from baton.runtime.errors import BatonError

_NO_EXTRAS = DeltaExtras()


class _ChoicesReply(Reply):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, generation: Generation, body: ChatBody | CompletionBody) -> None:
        super().__init__(generation, body)
        self._streams_usage = body.stream and body.stream_options.include_usage
        self._has_logprobs = generation.jobs[0].request.num_logprobs is not None
        self._created = int(time.time())
        self._frames: dict[int, tuple[str, str, str]] = {}

    @cached_property
    def _head(self) -> Json:
        """Not to be read before the first piece, which settles the version."""
        head: Json = {
            "id": f"{self.ID_PREFIX}-{self._generation.id}",
            "object": self.CHUNK_OBJECT if self._streams else self.OBJECT,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self._generation.version,
        }
        if self._streams_usage:
            head["usage"] = None  # In every chunk but the last.
        return head

    def message(self, whole: ChoiceOutput, index: int) -> Json:
        """The part of a choice that holds a plain reply's content."""
        raise NotImplementedError

    def delta(self, piece: OutputDelta, extras: DeltaExtras) -> Json:
        """The same in a chunk."""
        raise NotImplementedError

    def logprobs(self, entries: Sequence[PositionLogprobs]) -> Json:
        raise NotImplementedError

    def whole(self, pieces: Sequence[OutputDelta]) -> Json:
        by_choice: list[list[OutputDelta]] = [[] for _ in self._generation.jobs]
        for piece in pieces:
            by_choice[piece.index].append(piece)
        choices = [
            self._choice(
                n, self.message(each, n), each.prompt_logprobs + each.logprobs, each.finish_reason
            )
            for n, each in enumerate(map(join_deltas, by_choice))
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, piece: OutputDelta) -> str:
        if piece.finish_reason or (piece.extras and piece.extras != _NO_EXTRAS):
            return self._chunk(piece)
        if not piece.text:
            return ""
        # Such chunks differ only in their text, which comes after all else that a client chooses.
        if (frame := self._frames.get(piece.index)) is None:
            frame = self._chunk(OutputDelta("?", index=piece.index)).rpartition('"?"')
            self._frames[piece.index] = frame
        return f"{frame[0]}{encode_basestring_ascii(piece.text)}{frame[2]}"

    def closing(self) -> str:
        usage = (
            self._head | {"choices": [], "usage": self._usage()} if self._streams_usage else None
        )
        return f"{event(usage) if usage else ''}data: [DONE]\n\n"

    def failure(self, error: BatonError) -> str:
        return event(errors.describe(error)[1])

    def _chunk(self, piece: OutputDelta) -> str:
        extras = piece.extras or _NO_EXTRAS
        entries = [*extras.prompt_logprobs, *extras.logprobs] or None
        choice = self._choice(piece.index, self.delta(piece, extras), entries, piece.finish_reason)
        return event(self._head | {"choices": [choice]})

    def _choice(
        self,
        index: int,
        content: Json,
        entries: list[PositionLogprobs] | None,
        finish_reason: str | None,
    ) -> Json:
        logprobs = self.logprobs(entries) if self._has_logprobs and entries is not None else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


class ChatReply(_ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, generation: Generation, body: ChatBody) -> None:
        super().__init__(generation, body)
        self._reasoning_frames: dict[int, list[str]] = {}

    def opening(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}}
        choices = (self._choice(n, role, None, None) for n in range(len(self._generation.jobs)))
        return "".join(event(self._head | {"choices": [choice]}) for choice in choices)

    def message(self, whole: ChoiceOutput, index: int) -> Json:
        content = whole.text or (None if whole.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if whole.tool_calls:
            calls = enumerate(whole.tool_calls)
            message["tool_calls"] = [self._call(index, n, c.name, c.arguments) for n, c in calls]
        return {"message": message | _reasoning(whole.reasoning)}

    def delta(self, piece: OutputDelta, extras: DeltaExtras) -> Json:
        delta = _reasoning(extras.reasoning) | ({"content": piece.text} if piece.text else {})
        if extras.tool_calls:
            delta["tool_calls"] = [
                self._call_delta(piece.index, each) for each in extras.tool_calls
            ]
        return {"delta": delta}

    def logprobs(self, entries: Sequence[PositionLogprobs]) -> Json:
        return {"content": describe_entries(entries), "refusal": None}

    def _chunk(self, piece: OutputDelta) -> str:
        """Reasoning alone has a frame as text does, with a gap for each of its two names."""
        extras = piece.extras or _NO_EXTRAS
        has_more = piece.text or piece.finish_reason or extras.tool_calls or extras.logprobs
        if has_more or extras.prompt_logprobs or not extras.reasoning:
            return super()._chunk(piece)
        if (frame := self._reasoning_frames.get(piece.index)) is None:
            pattern = super()._chunk(OutputDelta("", extras=DeltaExtras("?"), index=piece.index))
            frame = self._reasoning_frames[piece.index] = pattern.rsplit('"?"', 2)
        return encode_basestring_ascii(extras.reasoning).join(frame)

    def _call(self, choice: int, number: int, name: str, arguments: str) -> Json:
        id_ = f"call_{self._generation.id}_{choice}_{number}"
        return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _call_delta(self, choice: int, delta: ToolCallDelta) -> Json:
        if delta.name is None:
            return {"index": delta.call_index, "function": {"arguments": delta.arguments}}
        return {"index": delta.call_index} | self._call(
            choice, delta.call_index, delta.name, delta.arguments
        )


class CompletionReply(_ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def message(self, whole: ChoiceOutput, index: int) -> Json:
        return {"text": whole.text}

    def delta(self, piece: OutputDelta, extras: DeltaExtras) -> Json:
        return {"text": piece.text}

    def logprobs(self, entries: Sequence[PositionLogprobs]) -> Json:
        def top(entry: PositionLogprobs) -> Json | None:
            if entry.chosen.logprob is None:
                return None
            named: Json = {}
            for each in *entry.top, entry.chosen:  # Two tokens may be spelt alike.
                named.setdefault(_name(each), each.logprob)
            return named

        return {
            "tokens": [_name(entry.chosen) for entry in entries],
            "token_logprobs": [entry.chosen.logprob for entry in entries],
            "top_logprobs": map(top, entries),
            "text_offset": [entry.offset for entry in entries],
        }


def describe_entries(entries: Sequence[PositionLogprobs]) -> Iterable[Json]:
    """Each is made as it is serialised, so that a thread which writes many lets go of the GIL."""
    return map(_describe_entry, entries) if entries else ()


def _describe_entry(entry: PositionLogprobs) -> Json:
    def describe(each: TokenLogprob) -> Json:
        return {"token": _name(each), "logprob": each.logprob, "bytes": list(each.token_bytes)}

    return describe(entry.chosen) | {"top_logprobs": [describe(each) for each in entry.top]}


def _name(candidate: TokenLogprob) -> str:
    try:
        return candidate.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token_bytes)


def _reasoning(text: str) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
