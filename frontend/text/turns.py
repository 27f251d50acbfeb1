"""Rearranging a chat's messages for templates that would refuse them, or drop some."""

from collections.abc import Sequence
from itertools import groupby, takewhile

from baton.frontend.text.ask import Message

_ACKNOWLEDGEMENT: Message = {"role": "assistant", "content": "OK."}  # An empty one is refused.


def with_one_system(messages: Sequence[Message]) -> Sequence[Message]:
    """Of several that open a chat, some templates keep only one and others refuse the second."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return [_joined(leading), *messages[len(leading) :]] if len(leading) > 1 else messages


def with_single_calls(messages: Sequence[Message]) -> list[Message]:
    """Llama's templates take one call to a message and no text beside it, and show no ids."""
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and turns and turns[-1].get("tool_calls"):
            turns += _paired(turns.pop(), list(group))
        else:
            turns += group
    return [part for message in turns for part in _split(message)]


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates want user and assistant in turn, not counting calls and results."""
    turns: list[Message] = []
    awaits_answer = False
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "user":
            turns += [*[_ACKNOWLEDGEMENT] * awaits_answer, _joined(list(group))]
            awaits_answer = True
        elif role == "assistant":
            turns.append(message := _joined(list(group)))
            awaits_answer &= bool(message.get("tool_calls"))
        else:
            turns += group
    return turns


def with_system_in_user(messages: Sequence[Message]) -> Sequence[Message]:
    """Mistral's older templates put it there too, but only while the user has the last word."""
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not users or messages[0]["role"] != "system" or messages[-1]["role"] != "tool":
        return messages
    at = users[-1]
    return [*messages[1:at], _joined([messages[0], messages[at]]), *messages[at + 1 :]]


def _joined(messages: Sequence[Message]) -> Message:
    joined = {
        **messages[-1],
        "content": "\n\n".join(filter(None, (m["content"] for m in messages))),
    }
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return joined | {"tool_calls": calls} if calls else joined


def _paired(message: Message, results: Sequence[Message]) -> list[Message]:
    """Each call before its result, which is found by its id, or failing that by its place."""
    calls = message["tool_calls"]
    places = {call.get("id"): at for at, call in enumerate(calls)}
    if len(places) < len(calls):
        places = {}
    parts = _split(message)
    placed = list(enumerate(parts, len(calls) - len(parts)))
    placed += [(places.get(each.get("tool_call_id"), at), each) for at, each in enumerate(results)]
    return [each for _, each in sorted(placed, key=lambda pair: pair[0])]


def _split(message: Message) -> list[Message]:
    if not (calls := message.get("tool_calls")):
        return [message]
    said: list[Message] = [{"role": message["role"], "content": message["content"]}]
    singles = [{**message, "content": "", "tool_calls": [call]} for call in calls]
    return [*said * bool(message["content"].strip()), *singles]
