"""Extracts tool calls from streamed text, in any of the formats of `tool_formats.py`.

The parser is recursive descent, written as generators that are sent one character at a time, so
how the text is chunked does not matter. It is lenient:

- Text that starts like a call but names no function stays text, unless a call was forced.
- In Hermes's format, a missing or extra final brace and a trailing comma are forgiven, and nothing
  between a call's name and its `</tool_call>` becomes text.
- In Llama's format, a call must name a known tool. It either follows the tag, or starts the reply
  and has `parameters` or `arguments`.
- Text before the calls and text after them are joined by one space or newline.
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
Parsing = Generator[None, str, Result]  # A parser that is sent characters and returns a `Result`.

_END = ""  # Sent after the last character.
_NAME_CHARACTER = re.compile(r"[\w.:/-]")


class _NotACall(Exception):
    """The input does not continue as a tool call."""


class ToolCallParser:
    def __init__(self, tool_format: ToolFormat, options: ToolOptions) -> None:
        self.num_begun = self.num_ended = 0
        self._format, self._options = tool_format, options
        self._text: list[str] = []
        self._deltas: list[tuple[int, str | None, list[str]]] = []
        self._pending: list[str] = []  # Characters that may be part of a call, or text.
        self._is_in_call = False  # Set once a call has a name. None of it is then text.
        self._is_seeking = False  # Set while in plain text, looking for an opener.
        self._has_text = False
        self._separator = ""  # Goes between the text before the calls and any text after them.
        self._lookahead: str | None = None
        self._parser = self._parse()
        next(self._parser)

    @property
    def is_done(self) -> bool:
        """Whether only one call is allowed and it has ended. The reply then ends too."""
        return self.num_ended > 0 and not self._options.allows_several

    def push(self, chunk: str, is_last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        is_idle = self._is_seeking and not (self._pending or is_last)
        if is_idle and self._format.opener[0] not in chunk and not chunk[-1:].isspace():
            return chunk, []  # Plain text is 40 times cheaper this way.
        with suppress(StopIteration):
            for character in [*chunk, _END] if is_last else chunk:
                self._parser.send(character)
        text, deltas, self._text, self._deltas = self._text, self._deltas, [], []
        return "".join(text), [ToolCallDelta(n, name, "".join(parts)) for n, name, parts in deltas]

    def _parse(self) -> Parsing[None]:
        if self._format.is_opener_optional:
            with suppress(_NotACall):
                yield from self._llama_calls(has_opener=False)
            self._emit_pending()
        while not self.is_done and (yield from self._peek()) != _END:
            self._is_seeking = True
            is_found = yield from self._until_opener()
            self._is_seeking = False
            if is_found:
                with suppress(_NotACall):
                    yield from self._calls_after_opener()
            self._emit_pending()

    def _until_opener(self) -> Parsing[bool]:
        """Emits the text up to an opener, less its trailing whitespace. False if there is none."""
        opener, tail = self._format.opener, ""
        while character := (yield from self._take()):
            if (tail := tail + character).endswith(opener):
                return True
            tail = partial_match(tail, opener)
            held = self._pending
            if len(held) > len(tail) and not held[-len(tail) - 1].isspace():
                self._emit_text(held[: len(held) - len(tail)])
                self._pending = list(tail)
        return False

    def _llama_calls(self, has_opener: bool) -> Parsing[None]:
        while not self.is_done:
            yield from self._call_object(may_be_answer=not (has_opener or self.num_begun))
            yield from self._end_call(" \n\r\t;,")

    def _calls_after_opener(self) -> Parsing[None]:
        if self._format.is_opener_optional:  # Llama's tag is never text, whatever follows it.
            del self._pending[-len(self._format.opener) :]
            yield from self._llama_calls(has_opener=True)
            return
        yield from self._skip_space()
        if self._format.closer:
            yield from self._hermes_call()
        elif (yield from self._peek()) == "[":
            yield from self._take()
            while not self.is_done and not (self.num_ended and (yield from self._peek()) == "]"):
                yield from self._call_object()
                yield from self._end_call(" \n\r\t,")
            yield from self._end_call("]")
        else:
            yield from self._named_call()
        yield from self._end_call(" \n\r\t")

    def _hermes_call(self) -> Parsing[None]:
        """Parses Hermes's format. After the name, nothing before the closer is text."""
        while True:
            try:
                yield from self._call_object()
            except _NotACall:
                if not self._is_in_call:
                    raise
            yield from self._end_call(" \n\r\t}")
            if self.is_done or (yield from self._until_closer()):
                return

    def _until_closer(self) -> Parsing[bool]:
        """Returns False if another opener comes first. If neither comes, the rest is text."""
        opener, closer, tail = self._format.opener, self._format.closer, ""
        while not tail.endswith(closer) and (character := (yield from self._take())):
            if (tail := (tail + character)[-len(closer) :]).endswith(opener):
                self._emit_text(self._pending[: -len(opener)])
                self._pending = list(opener)
                return False
        if not (tail == closer or closer.startswith("".join(self._pending))):
            raise _NotACall
        self._pending.clear()
        return True

    def _named_call(self) -> Parsing[None]:
        """Parses Mistral's `name[ARGS]{...}`."""
        name = ""
        while _NAME_CHARACTER.fullmatch((yield from self._peek())):
            name += yield from self._take()
        if (yield from self._peek()) == "[":
            yield from self._expect("[ARGS]")
        yield from self._skip_space()
        if not name or (yield from self._peek()) != "{":
            raise _NotACall
        self._begin(name)
        yield from self._value(self._add_arguments)
        self.num_ended += 1

    def _call_object(self, may_be_answer: bool = False) -> Parsing[None]:
        """Parses `{"name": ..., "arguments": ...}`.

        The arguments are streamed if the name came first, and are otherwise buffered. With
        `may_be_answer` the object could be an ordinary JSON answer, so it needs both keys.
        """
        name, has_arguments, has_begun, has_streamed, buffered = None, False, False, False, ""
        yield from self._skip_space()
        yield from self._expect("{")
        while True:
            key = yield from self._string()
            yield from self._skip_space()
            yield from self._expect(":")
            yield from self._skip_space()
            is_arguments = key in ("arguments", "parameters") and not (has_streamed or buffered)
            has_arguments |= is_arguments
            if is_name := key == "name" and name is None:
                name = yield from self._name()
            if name and not has_begun and (has_arguments or not may_be_answer):
                self._begin(name)
                has_begun = True
            if is_arguments and (yield from self._peek()) == '"':
                buffered = yield from self._string()
            elif is_arguments and has_begun and (yield from self._peek()) == "{":
                has_streamed = True
                yield from self._value(self._add_arguments)
            elif not is_name:
                parts: list[str] = []
                yield from self._value(parts.append)
                buffered = "".join(parts) if is_arguments and parts[0] == "{" else buffered
            yield from self._skip_space()
            if (yield from self._peek()) != ",":
                break
            yield from self._take()
            yield from self._skip_space()
            if (yield from self._peek()) in ("}", "<"):  # A trailing comma.
                break
        if not has_begun:
            raise _NotACall
        if not has_streamed:
            self._add_arguments(buffered or "{}")
        self.num_ended += 1
        yield from self._expect("}")

    def _name(self) -> Parsing[str]:
        name = yield from self._string()
        # Without an opener, only a known tool name distinguishes a call from a JSON answer.
        is_known = any(tool.name == name for tool in self._options.tools)
        if not name or (self._format.is_opener_optional and not is_known):
            raise _NotACall
        return name

    def _begin(self, name: str) -> None:
        if self._has_text and not self._separator:
            self._separator = "\n" if self._pending[0] == "\n" else " "
        self._deltas.append((self.num_begun, name, []))
        self.num_begun += 1
        self._pending.clear()
        self._is_in_call = True

    def _add_arguments(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append((self.num_begun - 1, None, []))
        self._deltas[-1][2].append(text)

    def _string(self) -> Parsing[str]:
        parts: list[str] = []
        yield from self._skip_space()
        if (yield from self._peek()) != '"':
            raise _NotACall
        yield from self._value(parts.append)
        try:
            text: str = json.loads("".join(parts), strict=False)
            text.encode()  # Raises if an escape has made a lone surrogate.
        except ValueError:
            raise _NotACall from None
        return text

    def _value(self, add: Callable[[str], None]) -> Parsing[None]:
        """Passes any JSON value to `add`. Only its brackets and quotes are checked."""
        if (yield from self._peek()) not in '{["':
            add((yield from self._require()))
            while (yield from self._peek()) not in ",}]< \n":  # `_END` is in any string.
                add((yield from self._take()))
            return
        depth, is_quoted = 0, False
        while True:
            if not is_quoted and (yield from self._peek()) == "<":  # The closer came too early.
                raise _NotACall
            add(character := (yield from self._require()))
            if is_quoted and character == "\\":
                add((yield from self._require()))
            elif character == '"':
                is_quoted = not is_quoted
            elif not is_quoted:
                depth += (character in "{[") - (character in "}]")
            if depth == 0 and not is_quoted:
                return

    def _expect(self, text: str) -> Parsing[None]:
        for character in text:
            if (yield from self._peek()) != character:
                raise _NotACall
            yield from self._take()

    def _skip_space(self) -> Parsing[None]:
        while (yield from self._peek()).isspace():
            yield from self._take()

    def _end_call(self, characters: str) -> Parsing[None]:
        """Ends a call: discards what was read of it, and any of `characters` that follow."""
        while (character := (yield from self._peek())) and character in characters:
            yield from self._take()
        self._pending.clear()
        self._is_in_call = False

    def _emit_pending(self) -> None:
        """Emits as text what turned out not to be a call."""
        is_truncated_call = self._options.must_call and self._lookahead == _END
        if not (self._is_in_call or self.is_done or is_truncated_call):
            self._emit_text(self._pending)
        self._pending, self._is_in_call = [], False

    def _emit_text(self, characters: list[str]) -> None:
        if characters:
            self._text += [self._separator, *characters]
            self._has_text, self._separator = True, ""

    def _require(self) -> Parsing[str]:
        if (character := (yield from self._take())) == _END:
            raise _NotACall
        return character

    def _take(self) -> Parsing[str]:
        if character := (yield from self._peek()):
            self._lookahead = None
            self._pending.append(character)
        return character

    def _peek(self) -> Parsing[str]:
        if self._lookahead is None:
            self._lookahead = yield
        return self._lookahead
