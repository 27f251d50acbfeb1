"""What a template does with each kind of message, found by trying it on short chats."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Literal

from baton.frontend.text.request import Message, Tool
from baton.frontend.text.templates.omissions import Write, tag
from baton.runtime.errors import RequestError

# Where a system message goes that does not open the chat: into a turn, or the message before it.
Place = Literal["system", "user", "previous"]


def _says(role: str, number: int, **more: object) -> Message:
    return {"role": role, "content": tag(number), **more}


_NAME, _ID = f"f{tag(0)}", "a" * 9
_TOOL = Tool(_NAME, "A tool.", {"type": "object", "properties": {}})
_CALL = {"id": _ID, "type": "function", "function": {"name": f"f{tag(1)}", "arguments": {}}}
_SYSTEM, _USER, _ANSWER = _says("system", 2), _says("user", 3), _says("assistant", 4)
_CALLER = _says("assistant", 5, tool_calls=[_CALL], reasoning_content="A thought.")
_RESULT, _NEXT_USER = _says("tool", 6, tool_call_id=_ID), _says("user", 7)
_LAST_ANSWER, _LATER = _says("assistant", 8), 9
# For each role, a chat that ends in it, and what comes next.
_CHATS = {
    "user": ([_USER, _ANSWER, _NEXT_USER], _LAST_ANSWER),
    "assistant": ([_USER, _ANSWER], _NEXT_USER),
    "tool": ([_USER, _CALLER, _RESULT], _LAST_ANSWER),
}


class TemplateCapabilities:
    """Each is tried when a chat first needs it. Where a trial is refused, nothing is rearranged."""

    def __init__(self, write: Write, has_tools: bool) -> None:
        self._write, self._tools = write, [_TOOL] * has_tools
        self._places: dict[str, Place] = {}

    @cached_property
    def drops_tools(self) -> bool:
        return _lacks(self._try([_USER]), _NAME)

    @cached_property
    def drops_calls(self) -> bool:
        return _lacks(self._try([_USER, {**_CALLER, "content": ""}, _RESULT]), tag(1))

    @cached_property
    def drops_text_beside_calls(self) -> bool:
        return _lacks(self._try([_USER, _CALLER, _RESULT]), _CALLER["content"])

    @cached_property
    def drops_results(self) -> bool:
        return _lacks(self._try([_USER, _CALLER, _RESULT]), _RESULT["content"])

    @cached_property
    def takes_system(self) -> bool:
        return self._try([_USER]) is None or _SYSTEM["content"] in (
            self._try([_SYSTEM, _USER]) or ""
        )

    @cached_property
    def takes_users_in_a_row(self) -> bool:
        return self._keeps_in_place("user", after="user")

    def place_after(self, role: str) -> Place:
        """The first that shows the message there, and changes nothing before it."""
        if role not in self._places:
            if self._keeps_in_place("system", after=role):
                self._places[role] = "system"
            elif role == "assistant" or self._keeps_in_place("user", after=role):
                self._places[role] = "user"
            else:
                self._places[role] = "previous"
        return self._places[role]

    def _keeps_in_place(self, role: str, after: str) -> bool:
        """With a system message at the start or without, and at the end of the chat or not."""
        (before, following), later = _CHATS[after], _says(role, _LATER)
        openings, last = [[], [_SYSTEM]] if self.takes_system else [[]], before[-1]["content"]
        endings = [[following]] if after == "assistant" else [[], [following]]
        for opening, ending in product(openings, endings):
            if (usual := self._try([*opening, *before, *ending])) is None or last not in usual:
                continue
            kept = usual[: usual.index(last) + len(last)]
            text = self._try([*opening, *before, later, *ending]) or ""
            if not text.startswith(kept) or later["content"] not in text[len(kept) :]:
                return False
        return True

    def _try(self, messages: Sequence[Message]) -> str | None:
        try:
            return self._write(messages, self._tools)
        except RequestError:
            return None


def _lacks(text: str | None, part: str) -> bool:
    return text is not None and part not in text
