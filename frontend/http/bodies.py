"""Reading JSON bodies, within limits on each and on all of them together."""

import codecs
from dataclasses import dataclass
from typing import Any

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from baton.runtime.errors import Overloaded

MAX_BODY_BYTES = 16 << 20
MAX_VALUES = 2_000_000  # Room for a million token ids, twice over.

# A body is charged what it will take once parsed: `[],` is three bytes, and a list is sixty-four.
_COST_PER_BYTE, _COST_PER_VALUE = 4, 64
_ROOM_BYTES = 256 << 20
# Only small bodies may use the reserve, so that a flood of large ones does not shut them out.
_SMALL_BYTES, _RESERVE_BYTES = 256 << 10, 64 << 20


@dataclass(slots=True)
class BodyRoom:
    """The memory of the bodies that are being read, parsed or tokenized."""

    used_bytes: int = 0


class JsonRequest(Request):
    """`read` takes room, and `release` gives it back."""

    def __init__(self, request: Request, room: BodyRoom) -> None:
        super().__init__(request.scope, request.receive)
        self._room, self._held_bytes = room, 0

    async def read(self) -> None:
        _refuse_past_limits(int(self.headers.get("content-length", 0)), 0)
        chunks, num_bytes, num_values = [], 0, 0
        try:
            async for chunk in self.stream():
                # Marks inside strings count too: telling them apart would take a parser.
                num_values += chunk.count(b",") + chunk.count(b"[") + chunk.count(b"{")
                num_bytes += len(chunk)
                _refuse_past_limits(num_bytes, num_values)
                self._hold(num_bytes * _COST_PER_BYTE + num_values * _COST_PER_VALUE)
                chunks.append(chunk)
            self._body = b"".join(chunks)
        except ClientDisconnect:
            raise HTTPException(400, "the body broke off") from None

    def release(self) -> None:
        self._room.used_bytes -= self._held_bytes
        self._held_bytes, self._body = 0, b""

    async def json(self) -> Any:
        # Unlike the standard parser, this refuses NaN, lone surrogates and endless nesting.
        try:
            return pydantic_core.from_json(
                self._body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False
            )
        except ValueError as error:
            problem = f"the body is not valid JSON in UTF-8: {error}"
            if "recursion limit" in problem:
                problem = "the body's JSON is nested past the limit of 200 levels"
            raise HTTPException(400, problem) from error

    def _hold(self, num_bytes: int) -> None:
        others = self._room.used_bytes - self._held_bytes
        if others + num_bytes > _ROOM_BYTES + _RESERVE_BYTES * (num_bytes <= _SMALL_BYTES):
            raise Overloaded("too many large requests are arriving at once; try again", 1)
        self._room.used_bytes, self._held_bytes = others + num_bytes, num_bytes


def _refuse_past_limits(num_bytes: int, num_values: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if num_values > MAX_VALUES:
        problem = f"the body is over the limit of {MAX_VALUES:,} commas and opening brackets"
        raise HTTPException(413, problem)
