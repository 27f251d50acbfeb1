"""Parses the server-sent events of a completion or chat stream, and notes when tokens arrive."""

import time

import msgspec

from baton.runtime.http_client import error_message

_MAX_LINE_BYTES = 1 << 24


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Event).decode


class EventReader:
    def __init__(self) -> None:
        self.token_times_s: list[float] = []  # From `time.perf_counter`.
        self.texts: list[str] = []
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.has_events = False
        self.is_done = False
        self._partial_line = b""

    def feed(self, data: bytes) -> None:
        now_s = time.perf_counter()
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self.has_events = True
                self._read(line[5:], now_s)
            elif line.startswith(b"error:"):  # Older releases of llama-server send this.
                self._fail(f"error event: {error_message(line[6:])}")
        if len(self._partial_line) > _MAX_LINE_BYTES:
            self._partial_line = b""
            self._fail("an event is too long")

    def _read(self, data: bytes, now_s: float) -> None:
        try:
            event = _decode(data)
        except (ValueError, RecursionError):
            if data.strip() == b"[DONE]":
                self.is_done = True
            elif data.strip():
                self._fail("an event is not a completion chunk")
            return
        if event.error:
            self._fail(f"error event: {error_message(data)}")
        if event.usage is not None:
            self.usage = event.usage
        if not event.choices:
            return
        choice = event.choices[0]
        if (delta := choice.delta) is None:
            text, is_token = choice.text, choice.finish_reason is None
        else:  # A chat's first delta has only a role. It is not a token, and may precede prefill.
            text = delta.content
            is_token = bool(delta.reasoning or delta.reasoning_content or delta.tool_calls)
        if text:
            self.texts.append(text)
        self.finish_reason = choice.finish_reason or self.finish_reason
        # If none of the tokens has any text, the finish event is the only sign of them.
        if text or is_token or (choice.finish_reason and not self.token_times_s):
            self.token_times_s.append(now_s)

    def _fail(self, cause: str) -> None:
        self.error = self.error or cause
