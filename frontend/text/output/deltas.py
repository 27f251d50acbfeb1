"""A reply as it is released, piece by piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from baton.runtime.requests import FinishReason

ReplyFinishReason = FinishReason | Literal["tool_calls"]


class ToolCallDelta(NamedTuple):
    call_index: int
    name: str | None  # With a call's first delta only.
    arguments: str = ""


class TokenLogprob(NamedTuple):
    token: int
    token_bytes: bytes
    logprob: float | None  # None for a prompt's first token.


class PositionLogprobs(NamedTuple):
    """A token with its scores."""

    chosen: TokenLogprob
    top: Sequence[TokenLogprob]
    offset: int  # Of its first character in the text.


@dataclass(slots=True)
class DeltaExtras:
    """What few pieces have, so that the others are cheap to make. Reasoning comes before text."""

    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
    logprobs: Sequence[PositionLogprobs] = ()
    prompt_logprobs: Sequence[PositionLogprobs] = ()


@dataclass(slots=True)  # Not frozen, like `Output`.
class OutputDelta:
    text: str
    finish_reason: ReplyFinishReason | None = None
    extras: DeltaExtras | None = None
    index: int = 0  # Of its choice.


@dataclass(slots=True)
class Call:
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ChoiceOutput:
    """One choice's pieces, joined."""

    text: str
    finish_reason: ReplyFinishReason | None
    reasoning: str
    tool_calls: list[Call]
    logprobs: list[PositionLogprobs]
    prompt_logprobs: list[PositionLogprobs]


def join_deltas(pieces: Sequence[OutputDelta]) -> ChoiceOutput:
    extras = [piece.extras for piece in pieces if piece.extras]
    calls: list[tuple[str, list[str]]] = []
    for delta in (delta for each in extras for delta in each.tool_calls):
        if delta.name is not None:
            calls.append((delta.name, []))
        calls[delta.call_index][1].append(delta.arguments)
    return ChoiceOutput(
        "".join(piece.text for piece in pieces),
        pieces[-1].finish_reason,
        "".join(each.reasoning for each in extras),
        [Call(name, "".join(parts)) for name, parts in calls],
        [entry for each in extras for entry in each.logprobs],
        [entry for each in extras for entry in each.prompt_logprobs],
    )
