"""Rewrites a chat's messages for templates that would refuse, drop or move some of them."""

import json
from collections.abc import Sequence
from hashlib import blake2b
from itertools import groupby, takewhile

from baton.frontend.text.request import Message, Tool
from baton.frontend.text.templates import provenance
from baton.frontend.text.templates.capabilities import TemplateCapabilities

_ACKNOWLEDGEMENT: Message = {"role": "assistant", "content": "OK."}  # It may not be empty.
_BEFORE_TOOLS = provenance.trusted("You can call these functions:\n\n")
_AFTER_TOOLS = provenance.trusted("""

To call one, write its name and arguments in exactly this form:
<tool_call>
{"name": "function_name", "arguments": {"key": "value"}}
</tool_call>
The result will come back between <tool_response> tags. If no function helps, just answer.""")


def with_one_system(messages: Sequence[Message]) -> Sequence[Message]:
    """Merges the leading system messages, since templates drop or refuse a second one."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return [_merge(leading), *messages[len(leading) :]] if len(leading) > 1 else messages


def with_system_placed(
    messages: Sequence[Message], capabilities: TemplateCapabilities
) -> Sequence[Message]:
    """Rewrites the system messages that the template would refuse, drop, or move to the top.

    If the template takes no system message, a leading one joins the first user message. A later
    one becomes a user message in the same place. If that would be refused too, or would change the
    prompt before it, it joins the user message or tool result that it follows.
    """
    has_later_system = any(message["role"] == "system" for message in messages[1:])
    if not has_later_system and (messages[0]["role"] != "system" or capabilities.takes_system):
        return messages
    runs: list[list[Message]] = []  # Each is merged into one message, in its first one's role.
    pending: list[Message] = []

    def place_pending(following: Message | None) -> bool:
        """Places the pending system messages. Returns whether `following` must merge with them."""
        previous = runs[-1][0]["role"] if runs else None
        if previous in ("user", "assistant", "tool"):
            place = capabilities.system_placement_after(previous)
        else:
            place = "system" if capabilities.takes_system else "user"
        if place == "system":
            runs.extend([each] for each in pending)
        elif following and following["role"] == "tool" and runs:
            return False  # Nothing may come between calls and their results.
        elif place == "previous":
            runs[-1] += pending
        else:
            runs.append([{**pending[0], "role": "user"}, *pending[1:]])
        pending.clear()
        is_user_next = place != "system" and following and following["role"] == "user"
        if not is_user_next or runs[-1][0]["role"] != "user":
            return False
        return previous is None or not capabilities.takes_users_in_a_row

    for message in messages:
        if message["role"] == "system":
            pending.append(message)
        elif pending and place_pending(message):
            runs[-1].append(message)
        else:
            runs.append([message])
    if pending:
        place_pending(None)
    return [{**run[0], "content": _merge(run)["content"]} if run[1:] else run[0] for run in runs]


def with_single_calls(messages: Sequence[Message]) -> list[Message]:
    """For Llama 3, whose templates take one call per message, no text beside it, and no call ids.

    A message's text comes first. Then each call gets its own message, followed by its result.
    """
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and turns and turns[-1].get("tool_calls"):
            turns += _pair_with_results(turns.pop(), list(group))
        else:
            turns += group
    return [part for message in turns for part in _split_calls(message)]


def with_alternating_roles(messages: Sequence[Message]) -> list[Message]:
    """For Mistral, where user and assistant must alternate, not counting calls and results.

    Adjacent messages of one role are merged, and an assistant's "OK." goes between a tool result
    and a user message.
    """
    turns: list[Message] = []
    awaits_answer = False
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "user":
            turns += [*[_ACKNOWLEDGEMENT] * awaits_answer, _merge(list(group))]
            awaits_answer = True
        elif role == "assistant":
            turns.append(message := _merge(list(group)))
            awaits_answer &= bool(message.get("tool_calls"))
        else:
            turns += group
    return turns


def with_system_in_user(messages: Sequence[Message]) -> Sequence[Message]:
    """For Mistral without [SYSTEM_PROMPT]: moves the system message into the last user message.

    Those templates do the same, but only if the chat ends with that message.
    """
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not users or messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    at = users[-1]
    return [*messages[1:at], _merge([messages[0], messages[at]]), *messages[at + 1 :]]


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """For Mistral, whose templates refuse a call id unless it has nine characters."""

    def short(id_: str) -> str:
        return id_ if len(id_) == 9 else blake2b(id_.encode()).hexdigest()[:9]

    def shorten(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [c | {"id": short(c.get("id", ""))} for c in calls]}
        if "tool_call_id" in message:
            return {**message, "tool_call_id": short(message["tool_call_id"])}
        return message

    return list(map(shorten, messages))


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    def rewritten(message: Message) -> Message:
        functions = (call["function"] for call in message["tool_calls"])
        bodies = ({key: each[key] for key in ("name", "arguments")} for each in functions)
        calls = (_enclosed("tool_call", _to_json(body)) for body in bodies)
        return {"role": message["role"], "content": _lines(message["content"], *calls)}

    return [rewritten(each) if each.get("tool_calls") else each for each in messages]


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    turns: list[tuple[str, list[str]]] = []
    was_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        if is_result := role == "tool":
            role, text = "user", _enclosed("tool_response", text)
        if was_result and role == "user":  # Some templates insist that roles alternate.
            turns[-1][1].append(text)
        else:
            turns.append((role, [text]))
        was_result = is_result
    return [{"role": role, "content": _lines(*texts)} for role, texts in turns]


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Describes the tools in the first message, since some templates refuse a system message."""
    listed = "\n".join(_to_json(tool.for_template()["function"]) for tool in tools)
    first, *others = messages
    description = provenance.concat([_BEFORE_TOOLS, listed, _AFTER_TOOLS])
    content = first["content"]
    texts = (content, description) if first["role"] == "system" else (description, content)
    return [{**first, "content": _lines(*texts)}, *others]


def _merge(messages: Sequence[Message]) -> Message:
    texts = filter(None, (message["content"] for message in messages))
    joined = {**messages[-1], "content": provenance.join("\n\n", texts)}
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return joined | {"tool_calls": calls} if calls else joined


def _pair_with_results(message: Message, results: Sequence[Message]) -> list[Message]:
    """Puts each call just before its result, which is matched by id, or else by position."""
    calls = message["tool_calls"]
    positions = {call.get("id"): at for at, call in enumerate(calls)}
    if len(positions) < len(calls):
        positions = {}
    parts = _split_calls(message)
    placed = list(enumerate(parts, len(calls) - len(parts)))
    for position, result in enumerate(results):
        placed.append((positions.get(result.get("tool_call_id"), position), result))
    return [each for _, each in sorted(placed, key=lambda pair: pair[0])]


def _split_calls(message: Message) -> list[Message]:
    if not (calls := message.get("tool_calls")):
        return [message]
    text = {"role": message["role"], "content": message["content"]}
    singles = [{**message, "content": "", "tool_calls": [call]} for call in calls]
    return [text, *singles] if message["content"].strip() else [*singles]


def _enclosed(name: str, text: str) -> str:
    return provenance.concat(
        [provenance.trusted(f"<{name}>\n"), text, provenance.trusted(f"\n</{name}>")]
    )


def _lines(*texts: str) -> str:
    return provenance.join("\n", filter(None, texts))


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
