"""The increments in which a reply is streamed, and the whole reply that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from baton.runtime.requests import FinishReason

ReplyFinishReason = FinishReason | Literal["tool_calls"]


class ToolCallDelta(NamedTuple):
    call_index: int
    name: str | None  # Only the first delta of a call has it.
    arguments: str = ""


class TokenLogprob(NamedTuple):
    token: int
    token_bytes: bytes
    logprob: float | None  # None for a prompt's first token.


class PositionLogprobs(NamedTuple):
    """The token at one position, and the likeliest tokens for that position."""

    chosen: TokenLogprob
    top: Sequence[TokenLogprob]
    offset: int  # The index in the text of the token's first character.


@dataclass(slots=True)
class DeltaExtras:
    """The fields that most deltas lack. They are apart so that a plain delta is cheap to make."""

    reasoning: str = ""  # It comes before the text of the same delta.
    tool_calls: Sequence[ToolCallDelta] = ()
    logprobs: Sequence[PositionLogprobs] = ()
    prompt_logprobs: Sequence[PositionLogprobs] = ()


@dataclass(slots=True)  # One is made per token, and frozen dataclasses are slower to make.
class OutputDelta:
    text: str
    finish_reason: ReplyFinishReason | None = None
    extras: DeltaExtras | None = None
    index: int = 0  # The index of the choice that it belongs to.


@dataclass(slots=True)
class Call:
    """A tool call. `arguments` is JSON text."""

    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ChoiceOutput:
    text: str
    finish_reason: ReplyFinishReason | None
    reasoning: str
    tool_calls: list[Call]
    logprobs: list[PositionLogprobs]
    prompt_logprobs: list[PositionLogprobs]


def join_deltas(deltas: Sequence[OutputDelta]) -> ChoiceOutput:
    extras = [delta.extras for delta in deltas if delta.extras]
    calls: list[tuple[str, list[str]]] = []
    for call in (call for each in extras for call in each.tool_calls):
        if call.name is not None:
            calls.append((call.name, []))
        calls[call.call_index][1].append(call.arguments)
    return ChoiceOutput(
        "".join(delta.text for delta in deltas),
        deltas[-1].finish_reason,
        "".join(each.reasoning for each in extras),
        [Call(name, "".join(parts)) for name, parts in calls],
        [entry for each in extras for entry in each.logprobs],
        [entry for each in extras for entry in each.prompt_logprobs],
    )
