"""The ways in which models write tool calls, and showing tools to a model that knows none."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from baton.frontend.text.request import Message, Tool
from baton.frontend.text.templates import provenance


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    is_bare: bool = False  # The opener may be left out, so a call must begin the reply.
    is_listed: bool = False  # One opener, and then the calls as a JSON list.
    name_end: str = ""  # If set, the name stands before this, and the arguments behind it.


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", arguments_key="parameters", is_bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", is_listed=True)
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", name_end="[ARGS]")

_BEFORE_TOOLS = provenance.own("You can call these functions:\n\n")
_AFTER_TOOLS = provenance.own("""

To call one, write its name and arguments in exactly this form:
<tool_call>
{"name": "function_name", "arguments": {"key": "value"}}
</tool_call>
The result will come back between <tool_response> tags. If no function helps, just answer.""")


def format_of(template: str) -> ToolFormat | None:
    """For a template that takes `tools`. None if it teaches a format that is not known here."""
    if MISTRAL.opener in template:
        return MISTRAL_NAMED if MISTRAL_NAMED.name_end in template else MISTRAL
    if HERMES.opener in template and not ("<function=" in template or "<arg_key>" in template):
        return HERMES
    return LLAMA if LLAMA.opener in template or "ipython" in template else None


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates refuse a call's id unless it has nine characters."""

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
    """In Hermes's form, for a template that would drop or refuse them. So are the next two."""

    def rewritten(message: Message) -> Message:
        calls = [
            _enclosed(
                "tool_call", _to_json({k: call["function"][k] for k in ("name", "arguments")})
            )
            for call in message["tool_calls"]
        ]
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
    """Not in a system message of our own, since some templates refuse those."""
    listed = "\n".join(_to_json(tool.for_template()["function"]) for tool in tools)
    first, *others = messages
    texts = [first["content"]]
    texts.insert(
        first["role"] == "system", provenance.concat([_BEFORE_TOOLS, listed, _AFTER_TOOLS])
    )
    return [{**first, "content": _lines(*texts)}, *others]


def _enclosed(name: str, text: str) -> str:
    return provenance.concat([provenance.own(f"<{name}>\n"), text, provenance.own(f"\n</{name}>")])


def _lines(*texts: str) -> str:
    return provenance.join("\n", filter(None, texts))


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
