"""Finding tool calls in a reply as it streams.

The parser is a generator that is sent one character at a time, so how the text was cut cannot
matter. What begins like a call but yields no name is given back as text.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from baton.frontend.text.output.deltas import ToolCallDelta
from baton.frontend.text.output.stops import partial_match
from baton.frontend.text.request import ToolOptions
from baton.frontend.text.tool_formats import ToolFormat

Result = TypeVar("Result")
Reading = Generator[None, str, Result]

_END = ""  # Sent in place of a character.
_NAME_CHARACTER = re.compile(r"[\w.:/-]")


class _NoCall(Exception):
    pass


class ToolCallParser:
    def __init__(self, form: ToolFormat, toolbox: ToolOptions) -> None:
        self.num_begun = self.num_ended = 0
        self._form, self._toolbox = form, toolbox
        self._text: list[str] = []
        self._deltas: list[tuple[int, str | None, list[str]]] = []
        self._unclaimed: list[str] = []  # What has been read that may yet turn out to be text.
        self._is_in_call = False  # Once a call has a name, none of it is text.
        self._is_seeking = False  # Whether it is in plain text, looking for an opener.
        self._has_text = False
        self._gap = ""  # Between the text before calls and any that follows them.
        self._ahead: str | None = None
        self._reader = self._read()
        next(self._reader)

    @property
    def is_done(self) -> bool:
        """Whether the one call that was allowed has ended. Nothing after it is read."""
        return self.num_ended > 0 and not self._toolbox.allows_several

    def push(self, piece: str, is_last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        is_idle = self._is_seeking and not (self._unclaimed or is_last)
        if is_idle and self._form.opener[0] not in piece and not piece[-1:].isspace():
            return piece, []
        with suppress(StopIteration):
            for character in [*piece, _END] if is_last else piece:
                self._reader.send(character)
        text, deltas, self._text, self._deltas = self._text, self._deltas, [], []
        return "".join(text), [ToolCallDelta(n, name, "".join(parts)) for n, name, parts in deltas]

    def _read(self) -> Reading[None]:
        if self._form.is_bare:
            with suppress(_NoCall):
                yield from self._bare_calls(is_marked=False)
            self._give_back()
        while not self.is_done and (yield from self._peek()) != _END:
            self._is_seeking = True
            is_found = yield from self._until_opener()
            self._is_seeking = False
            if is_found:
                with suppress(_NoCall):
                    yield from self._marked_calls()
            self._give_back()

    def _until_opener(self) -> Reading[bool]:
        """Blank space before an opener is held too, as it is no part of the text."""
        opener, tail = self._form.opener, ""
        while character := (yield from self._take()):
            if (tail := tail + character).endswith(opener):
                return True
            tail = partial_match(tail, opener)
            held = self._unclaimed
            if len(held) > len(tail) and not held[-len(tail) - 1].isspace():
                self._say(held[: len(held) - len(tail)])
                self._unclaimed = list(tail)
        return False

    def _bare_calls(self, is_marked: bool) -> Reading[None]:
        while not self.is_done:
            yield from self._object(may_be_answer=not (is_marked or self.num_begun))
            yield from self._drop(" \n\r\t;,")

    def _marked_calls(self) -> Reading[None]:
        form = self._form
        if form.is_bare:  # Its opener is no text, whatever follows.
            del self._unclaimed[-len(form.opener) :]
            yield from self._bare_calls(is_marked=True)
            return
        yield from self._skip_space()
        if form.closer:
            yield from self._enclosed()
        elif (yield from self._peek()) == "[":
            yield from self._take()
            while not self.is_done and not (self.num_ended and (yield from self._peek()) == "]"):
                yield from self._object()
                yield from self._drop(" \n\r\t,")
            yield from self._drop("]")
        else:
            yield from self._named()
        yield from self._drop(" \n\r\t")

    def _enclosed(self) -> Reading[None]:
        """Once a call has a name, all up to its closer belongs to it, however malformed."""
        while True:
            try:
                yield from self._object()
            except _NoCall:
                if not self._is_in_call:
                    raise
            yield from self._drop(" \n\r\t}")
            if self.is_done or (yield from self._until_closer()):
                return

    def _until_closer(self) -> Reading[bool]:
        """False if the model goes on to the next opener. Without a closer, the rest is text."""
        opener, closer, tail = self._form.opener, self._form.closer, ""
        while not tail.endswith(closer) and (character := (yield from self._take())):
            if (tail := (tail + character)[-len(closer) :]).endswith(opener):
                self._say(self._unclaimed[: -len(opener)])
                self._unclaimed = list(opener)
                return False
        if not (tail == closer or closer.startswith("".join(self._unclaimed))):
            raise _NoCall
        self._unclaimed.clear()
        return True

    def _named(self) -> Reading[None]:
        name = ""
        while _NAME_CHARACTER.fullmatch((yield from self._peek())):
            name += yield from self._take()
        if (yield from self._peek()) == "[":
            yield from self._expect("[ARGS]")
        yield from self._skip_space()
        if not name or (yield from self._peek()) != "{":
            raise _NoCall
        self._begin(name)
        yield from self._value(self._add_arguments)
        self.num_ended += 1

    def _object(self, may_be_answer: bool = False) -> Reading[None]:
        """Arguments stream if the name came before them, and otherwise wait for it.

        What may be an answer in JSON is a call only once it has both.
        """
        name, has_arguments, has_begun, has_streamed, early = None, False, False, False, ""
        yield from self._skip_space()
        yield from self._expect("{")
        while True:
            key = yield from self._string()
            yield from self._skip_space()
            yield from self._expect(":")
            yield from self._skip_space()
            is_arguments = key in ("arguments", "parameters") and not (has_streamed or early)
            has_arguments |= is_arguments
            if is_name := key == "name" and name is None:
                name = yield from self._name()
            if name and not has_begun and (has_arguments or not may_be_answer):
                self._begin(name)
                has_begun = True
            if is_arguments and (yield from self._peek()) == '"':
                early = yield from self._string()
            elif is_arguments and has_begun and (yield from self._peek()) == "{":
                has_streamed = True
                yield from self._value(self._add_arguments)
            elif not is_name:
                parts: list[str] = []
                yield from self._value(parts.append)
                early = "".join(parts) if is_arguments and parts[0] == "{" else early
            yield from self._skip_space()
            if (yield from self._peek()) != ",":
                break
            yield from self._take()
            yield from self._skip_space()
            if (yield from self._peek()) in ("}", "<"):  # A comma too many.
                break
        if not has_begun:
            raise _NoCall
        if not has_streamed:
            self._add_arguments(early or "{}")
        self.num_ended += 1
        yield from self._expect("}")

    def _name(self) -> Reading[str]:
        name = yield from self._string()
        # Without an opener, only a known name tells a call from an answer in JSON.
        is_known = any(tool.name == name for tool in self._toolbox.tools)
        if not name or (self._form.is_bare and not is_known):
            raise _NoCall
        return name

    def _begin(self, name: str) -> None:
        if self._has_text and not self._gap:
            self._gap = "\n" if self._unclaimed[0] == "\n" else " "
        self._deltas.append((self.num_begun, name, []))
        self.num_begun += 1
        self._unclaimed.clear()
        self._is_in_call = True

    def _add_arguments(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append((self.num_begun - 1, None, []))
        self._deltas[-1][2].append(text)

    def _string(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._skip_space()
        if (yield from self._peek()) != '"':
            raise _NoCall
        yield from self._value(parts.append)
        try:
            text: str = json.loads("".join(parts), strict=False)
            text.encode()  # An escape can make half of a surrogate pair.
        except ValueError:
            raise _NoCall from None
        return text

    def _value(self, add: Callable[[str], None]) -> Reading[None]:
        """Any JSON value, judged by its brackets and quotes alone."""
        if (yield from self._peek()) not in '{["':
            add((yield from self._require()))
            while (yield from self._peek()) not in ",}]< \n":  # The end is in every string.
                add((yield from self._take()))
            return
        depth, is_quoted = 0, False
        while True:
            if not is_quoted and (yield from self._peek()) == "<":  # A closer, come too soon.
                raise _NoCall
            add(character := (yield from self._require()))
            if is_quoted and character == "\\":
                add((yield from self._require()))
            elif character == '"':
                is_quoted = not is_quoted
            elif not is_quoted:
                depth += (character in "{[") - (character in "}]")
            if depth == 0 and not is_quoted:
                return

    def _expect(self, text: str) -> Reading[None]:
        for character in text:
            if (yield from self._peek()) != character:
                raise _NoCall
            yield from self._take()

    def _skip_space(self) -> Reading[None]:
        while (yield from self._peek()).isspace():
            yield from self._take()

    def _drop(self, characters: str) -> Reading[None]:
        """After a call: what was read of it, and any of these, are no text."""
        while (character := (yield from self._peek())) and character in characters:
            yield from self._take()
        self._unclaimed.clear()
        self._is_in_call = False

    def _give_back(self) -> None:
        is_cut_call = self._toolbox.must_call and self._ahead == _END
        if not (self._is_in_call or self.is_done or is_cut_call):
            self._say(self._unclaimed)
        self._unclaimed, self._is_in_call = [], False

    def _say(self, characters: list[str]) -> None:
        if characters:
            self._text += [self._gap, *characters]
            self._has_text, self._gap = True, ""

    def _require(self) -> Reading[str]:
        if (character := (yield from self._take())) == _END:
            raise _NoCall
        return character

    def _take(self) -> Reading[str]:
        if character := (yield from self._peek()):
            self._ahead = None
            self._unclaimed.append(character)
        return character

    def _peek(self) -> Reading[str]:
        if self._ahead is None:
            self._ahead = yield
        return self._ahead
