"""Probes a template with short chats, to learn which messages it refuses, drops or moves."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import product
from typing import Literal

from baton.frontend.text.request import Message, Tool
from baton.frontend.text.templates.omissions import Render, sentinel
from baton.runtime.errors import RequestError

# Where a system message in mid-chat goes: in a turn of either role, or into the previous message.
SystemPlacement = Literal["system", "user", "previous"]


def _message(role: str, number: int, **fields: object) -> Message:
    return {"role": role, "content": sentinel(number), **fields}


_NAME, _ID = f"f{sentinel(0)}", "a" * 9
_TOOL = Tool(_NAME, "A tool.", {"type": "object", "properties": {}})
_CALL = {"id": _ID, "type": "function", "function": {"name": f"f{sentinel(1)}", "arguments": {}}}
_SYSTEM, _USER, _ANSWER = _message("system", 2), _message("user", 3), _message("assistant", 4)
_CALLER = _message("assistant", 5, tool_calls=[_CALL], reasoning_content="A thought.")
_RESULT, _NEXT_USER = _message("tool", 6, tool_call_id=_ID), _message("user", 7)
_LAST_ANSWER, _INSERTED_NUMBER = _message("assistant", 8), 9
# For each role: a chat that ends with a message of that role, and the message that would follow.
_CHATS = {
    "user": ([_USER, _ANSWER, _NEXT_USER], _LAST_ANSWER),
    "assistant": ([_USER, _ANSWER], _NEXT_USER),
    "tool": ([_USER, _CALLER, _RESULT], _LAST_ANSWER),
}


class TemplateCapabilities:
    """Each property is probed on first use. If the template raises, `drops_...` is False."""

    def __init__(self, render: Render, has_tools: bool) -> None:
        self._render, self._tools = render, [_TOOL] * has_tools
        self.system_placement_after = cache(self._system_placement_after)

    @cached_property
    def drops_tools(self) -> bool:
        return self._drops([_USER], _NAME)

    @cached_property
    def drops_calls(self) -> bool:
        return self._drops([_USER, {**_CALLER, "content": ""}, _RESULT], sentinel(1))

    @cached_property
    def drops_text_beside_calls(self) -> bool:
        return self._drops([_USER, _CALLER, _RESULT], _CALLER["content"])

    @cached_property
    def drops_results(self) -> bool:
        return self._drops([_USER, _CALLER, _RESULT], _RESULT["content"])

    @cached_property
    def takes_system(self) -> bool:
        text = self._probe([_SYSTEM, _USER]) or ""
        return _SYSTEM["content"] in text or self._probe([_USER]) is None

    @cached_property
    def takes_users_in_a_row(self) -> bool:
        return self._keeps_in_place("user", after="user")

    def _system_placement_after(self, role: str) -> SystemPlacement:
        if self._keeps_in_place("system", after=role):
            return "system"
        is_user_kept = role == "assistant" or self._keeps_in_place("user", after=role)
        return "user" if is_user_kept else "previous"

    def _keeps_in_place(self, role: str, after: str) -> bool:
        """Whether a `role` message after an `after` message stays there, and changes nothing
        before it. This is probed with and without a leading system message and a following one.
        """
        (before, following), inserted = _CHATS[after], _message(role, _INSERTED_NUMBER)
        openings, last = [[], [_SYSTEM]] if self.takes_system else [[]], before[-1]["content"]
        endings = [[following]] if after == "assistant" else [[], [following]]
        for opening, ending in product(openings, endings):
            if (usual := self._probe([*opening, *before, *ending])) is None or last not in usual:
                continue
            kept = usual[: usual.index(last) + len(last)]
            text = self._probe([*opening, *before, inserted, *ending]) or ""
            if not text.startswith(kept) or inserted["content"] not in text[len(kept) :]:
                return False
        return True

    def _drops(self, messages: Sequence[Message], part: str) -> bool:
        return (text := self._probe(messages)) is not None and part not in text

    def _probe(self, messages: Sequence[Message]) -> str | None:
        try:
            return self._render(messages, self._tools)
        except RequestError:
            return None
