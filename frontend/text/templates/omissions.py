"""Noticing what a template leaves out of a prompt, and putting back what has a known place."""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from baton.frontend.text.output import reasoning
from baton.frontend.text.request import Message, Tool
from baton.frontend.text.templates import provenance
from baton.frontend.text.tool_formats import ToolFormat

Write = Callable[[Sequence[Message], Sequence[Tool]], str]

_NONCE = f"{secrets.randbits(64):020}"  # Digits come through any change of case or escaping.


def tag(number: int) -> str:
    """A text that no client sends, and that is no part of another tag."""
    return f"{_NONCE}{number:07}"


def seems_whole(text: str, messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    """Whether all is there, in order. If not, the template may only have moved or changed it."""
    shadow, at, escaped_roles = provenance.shadow_of(text), 0, set[str]()

    def end_of(part: str) -> int:
        found = text.find(part, at)
        while found >= 0 and shadow.startswith(part, found):  # The template says the same.
            found = text.find(part, found + 1)
        return found + len(part) if found >= 0 else -1

    for message in messages:
        role, content = message["role"], message["content"]
        content = content.rpartition(reasoning.CLOSE)[2] if role == "assistant" else content
        parts = [content.strip()]
        if calls := message.get("tool_calls"):
            parts += (call["function"]["name"] for call in calls)
        for part in filter(None, parts):
            if role in escaped_roles or (end := end_of(part)) < 0:
                escaped_roles.add(role)
                if (end := end_of(json.dumps(part, ensure_ascii=False)[1:-1])) < 0:
                    return False
            at = end
    at = 0
    return all(end_of(tool.name) >= 0 for tool in tools)


def first_omitted(write: Write, messages: Sequence[Message], tools: Sequence[Tool]) -> str | None:
    """Describes it for the client. It is found by writing the prompt with a tag on each part."""
    parts: list[str] = []

    def tagged(text: str, description: str) -> str:
        parts.append(description)
        return text + tag(len(parts) - 1)

    def with_tags(message: Message) -> Message:
        content, calls = message["content"], message.get("tool_calls")
        if content.strip():
            description = f"the {message['role']} message {content.strip()[:40]!r}"
            message = {**message, "content": tagged(content, description)}
        if calls:
            names = (call["function"]["name"] for call in calls)
            renamed = (tagged(name, f"the call to {name[:128]}") for name in names)
            message = {**message, "tool_calls": list(map(_renamed, calls, renamed))}
        return message

    tools = [replace(tool, name=tagged(tool.name, f"the tool {tool.name}")) for tool in tools]
    shown = {each[:7] for each in write(list(map(with_tags, messages)), tools).split(_NONCE)[1:]}
    return next((part for number, part in enumerate(parts) if f"{number:07}" not in shown), None)


def write_with_text_before_calls(
    write: Write, form: ToolFormat, messages: Sequence[Message], tools: Sequence[Tool]
) -> str:
    """For a template that shows only the calls. Their text goes where the model wrote it."""
    said: list[tuple[str, str]] = []
    numbers = count(9_999_999, -1)  # Apart from those of `first_omitted`.

    def marked(message: Message) -> Message:
        if not ((calls := message.get("tool_calls")) and message["content"].strip()):
            return message
        said.append((mark := tag(next(numbers)), message["content"]))
        first = _renamed(calls[0], mark + calls[0]["function"]["name"])
        return {**message, "content": "", "tool_calls": [first, *calls[1:]]}

    text = write(list(map(marked, messages)), tools)

    def pieces() -> Iterator[str]:
        at = 0
        for mark, content in said:
            if (place := text.find(mark, at)) < 0:
                break
            if (opener := provenance.shadow_of(text).rfind(form.opener, at, place)) >= 0:
                yield from (text[at:opener], content, "\n" * bool(form.closer))
                at = opener
            yield text[at:place]
            at = place + len(mark)
        yield text[at:]

    return provenance.concat(list(pieces())) if said else text


def _renamed(call: Message, name: str) -> Message:
    return {**call, "function": {**call["function"], "name": name}}
