"""Formatting replies for OpenAI's Chat Completions and Completions APIs."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from json.encoder import encode_basestring_ascii
from typing import ClassVar

from baton.frontend.api import errors
from baton.frontend.api.openai.body import ChatBody, CompletionBody
from baton.frontend.api.reply import Reply, sse_event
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
        self._has_logprobs = generation.choices[0].request.num_logprobs is not None
        self._templates: dict[tuple[int, bool], list[str]] = {}

    @abstractmethod
    def choice_content(self, output: ChoiceOutput, index: int) -> Json:
        """The fields that hold a choice's content, in a reply that is not streamed."""

    @abstractmethod
    def chunk_content(self, delta: OutputDelta, extras: DeltaExtras) -> Json:
        """The fields that hold a choice's content, in a streamed chunk."""

    @abstractmethod
    def format_logprobs(self, positions: Sequence[PositionLogprobs]) -> Json: ...

    def full_response(self, deltas: Sequence[OutputDelta]) -> Json:
        by_choice: list[list[OutputDelta]] = [[] for _ in self._generation.choices]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        choices = []
        for index, output in enumerate(map(join_deltas, by_choice)):
            content = self.choice_content(output, index)
            positions = output.prompt_logprobs + output.logprobs
            choices.append(self._choice(index, content, positions, output.finish_reason))
        return self._common_fields | {"choices": choices, "usage": self._usage()}

    def delta_events(self, delta: OutputDelta) -> str:
        text, reasoning, has_more = delta.text, "", delta.finish_reason is not None
        if extras := delta.extras:
            reasoning = extras.reasoning
            has_more |= any((extras.tool_calls, extras.logprobs, extras.prompt_logprobs))
        if has_more or (text and reasoning):
            return self._chunk(delta)
        if not (text or reasoning):
            return ""
        key = delta.index, not text
        if (template := self._templates.get(key)) is None:
            template = self._templates[key] = self._make_template(*key)
        return encode_basestring_ascii(text or reasoning).join(template)

    def closing_events(self) -> str:
        done = "data: [DONE]\n\n"
        if not self._streams_usage:
            return done
        return sse_event(self._common_fields | {"choices": [], "usage": self._usage()}) + done

    def error_event(self, error: BatonError) -> str:
        return sse_event(errors.status_and_body(error)[1])

    @cached_property
    def _common_fields(self) -> Json:
        """Do not read this before the first delta, since the version can change until then."""
        fields: Json = {
            "id": f"{self.ID_PREFIX}-{self._generation.id}",
            "object": self.CHUNK_OBJECT if self._is_stream else self.OBJECT,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self._generation.version,
        }
        if self._streams_usage:
            fields["usage"] = None  # It is null in every chunk but the last.
        return fields

    def _make_template(self, index: int, is_reasoning: bool) -> list[str]:
        """Most chunks differ only in their text, so the JSON around it is serialized just once.

        The placeholder is split off from the right, because the model's name may be "?" too.
        """
        if is_reasoning:  # The text appears in two fields.
            return self._chunk(OutputDelta("", None, DeltaExtras("?"), index)).rsplit('"?"', 2)
        return self._chunk(OutputDelta("?", index=index)).rsplit('"?"', 1)

    def _chunk(self, delta: OutputDelta) -> str:
        extras = delta.extras or _NO_EXTRAS
        content = self.chunk_content(delta, extras)
        positions = [*extras.prompt_logprobs, *extras.logprobs] or None
        choice = self._choice(delta.index, content, positions, delta.finish_reason)
        return sse_event(self._common_fields | {"choices": [choice]})

    def _choice(
        self,
        index: int,
        content: Json,
        positions: list[PositionLogprobs] | None = None,
        finish_reason: str | None = None,
    ) -> Json:
        logprobs = None
        if self._has_logprobs and positions is not None:
            logprobs = self.format_logprobs(positions)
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

    def opening_events(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}}
        choices = (self._choice(index, role) for index in range(len(self._generation.choices)))
        return "".join(sse_event(self._common_fields | {"choices": [each]}) for each in choices)

    def choice_content(self, output: ChoiceOutput, index: int) -> Json:
        content = output.text or (None if output.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if output.tool_calls:
            calls = enumerate(output.tool_calls)
            message["tool_calls"] = [self._call(index, n, c.name, c.arguments) for n, c in calls]
        return {"message": message | _reasoning_fields(output.reasoning)}

    def chunk_content(self, delta: OutputDelta, extras: DeltaExtras) -> Json:
        fields = _reasoning_fields(extras.reasoning)
        if delta.text:
            fields["content"] = delta.text
        if extras.tool_calls:
            fields["tool_calls"] = [self._call_delta(delta.index, c) for c in extras.tool_calls]
        return {"delta": fields}

    def format_logprobs(self, positions: Sequence[PositionLogprobs]) -> Json:
        return {"content": format_chat_logprobs(positions), "refusal": None}

    def _call(self, choice_index: int, call_index: int, name: str, arguments: str) -> Json:
        id_ = f"call_{self._generation.id}_{choice_index}_{call_index}"
        return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _call_delta(self, choice_index: int, delta: ToolCallDelta) -> Json:
        if delta.name is None:
            return {"index": delta.call_index, "function": {"arguments": delta.arguments}}
        call = self._call(choice_index, delta.call_index, delta.name, delta.arguments)
        return {"index": delta.call_index} | call


class CompletionReply(_ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def choice_content(self, output: ChoiceOutput, index: int) -> Json:
        return {"text": output.text}

    def chunk_content(self, delta: OutputDelta, extras: DeltaExtras) -> Json:
        return {"text": delta.text}

    def format_logprobs(self, positions: Sequence[PositionLogprobs]) -> Json:
        def top(position: PositionLogprobs) -> Json | None:
            if position.chosen.logprob is None:
                return None
            by_text: Json = {}
            for each in *position.top, position.chosen:  # Two tokens can have the same text.
                by_text.setdefault(_token_text(each), each.logprob)
            return by_text

        return {
            "tokens": [_token_text(position.chosen) for position in positions],
            "token_logprobs": [position.chosen.logprob for position in positions],
            "top_logprobs": map(top, positions),
            "text_offset": [position.offset for position in positions],
        }


def format_chat_logprobs(positions: Sequence[PositionLogprobs]) -> Iterable[Json]:
    """The result is lazy, so that a thread which serializes it releases the GIL now and then."""
    return map(_format_position, positions) if positions else ()


def _format_position(position: PositionLogprobs) -> Json:
    def entry(each: TokenLogprob) -> Json:
        return {"token": _token_text(each), "logprob": each.logprob, "bytes": [*each.token_bytes]}

    return entry(position.chosen) | {"top_logprobs": [entry(each) for each in position.top]}


def _token_text(token: TokenLogprob) -> str:
    try:
        return token.token_bytes.decode()
    except UnicodeDecodeError:  # The token is part of a character.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)


def _reasoning_fields(text: str) -> Json:
    """Some clients read `reasoning_content` and others read `reasoning`, so both are sent."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
