"""Rearranging a chat's messages for templates that would refuse them, or drop some."""

from collections.abc import Sequence
from itertools import groupby, takewhile

from baton.frontend.text.request import Message
from baton.frontend.text.templates import provenance
from baton.frontend.text.templates.capabilities import TemplateCapabilities

_ACKNOWLEDGEMENT: Message = {"role": "assistant", "content": "OK."}  # An empty one is refused.


def with_one_system(messages: Sequence[Message]) -> Sequence[Message]:
    """Of several that open a chat, some templates keep only one and others refuse the second."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return [_joined(leading), *messages[len(leading) :]] if len(leading) > 1 else messages


def with_system_placed(
    messages: Sequence[Message], habits: TemplateCapabilities
) -> Sequence[Message]:
    """Where a template would refuse a system message, drop it, or move it to the top."""
    if all(message["role"] != "system" for message in messages[1:]) and (
        messages[0]["role"] != "system" or habits.takes_system
    ):
        return messages
    runs: list[list[Message]] = []  # Each becomes one message, with the role of its first.
    waiting: list[Message] = []

    def place_waiting(following: Message | None) -> bool:
        """Returns whether the following message must join them."""
        previous = runs[-1][0]["role"] if runs else None
        opening = "system" if habits.takes_system else "user"
        place = (
            habits.place_after(previous) if previous in ("user", "assistant", "tool") else opening
        )
        if place == "system":
            runs.extend([each] for each in waiting)
        elif following and following["role"] == "tool" and runs:
            return False  # Nothing may come between calls and their results.
        elif place == "previous":
            runs[-1] += waiting
        else:
            runs.append([{**waiting[0], "role": "user"}, *waiting[1:]])
        waiting.clear()
        is_user_next = place != "system" and following and following["role"] == "user"
        if not is_user_next or runs[-1][0]["role"] != "user":
            return False
        return previous is None or not habits.takes_users_in_a_row

    for message in messages:
        if message["role"] == "system":
            waiting.append(message)
        elif waiting and place_waiting(message):
            runs[-1].append(message)
        else:
            runs.append([message])
    if waiting:
        place_waiting(None)
    return [{**run[0], "content": _joined(run)["content"]} if run[1:] else run[0] for run in runs]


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
    if not users or messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    at = users[-1]
    return [*messages[1:at], _joined([messages[0], messages[at]]), *messages[at + 1 :]]


def _joined(messages: Sequence[Message]) -> Message:
    texts = filter(None, (message["content"] for message in messages))
    joined = {**messages[-1], "content": provenance.join("\n\n", texts)}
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
