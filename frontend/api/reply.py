"""Sending a generation to its client. A plain reply is made of the same pieces as a stream."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.frontend.dispatch.generation import Generation
from baton.frontend.text.output.deltas import OutputDelta
from baton.frontend.text.request import Json
from baton.runtime.errors import BatonError
from baton.runtime.tasks import race

_MOST_ENTRIES_ON_LOOP = 128  # With 20 alternatives each, a few milliseconds' work.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]


class Reply(Response):
    """Generates while it is being sent, and stops as soon as the client leaves."""

    def __init__(self, generation: Generation, body: Any) -> None:
        super().__init__()
        self._generation, self._streams = generation, bool(body.stream)
        self._model: str = body.model or generation.model

    def whole(self, pieces: Sequence[OutputDelta]) -> Json:
        """The plain reply."""
        raise NotImplementedError

    def opening(self) -> str:
        """The events before the first piece's."""
        return ""

    def events(self, piece: OutputDelta) -> str:
        raise NotImplementedError

    def closing(self) -> str:
        raise NotImplementedError

    def failure(self, error: BatonError) -> str:
        """In place of the closing. It must make the dialect's official client raise."""
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with aclosing(self._generation.pieces):
            reply = self._stream if self._streams else self._join
            await race(reply(scope, receive, send), client_left())

    def _version_header(self) -> tuple[bytes, bytes]:
        """Responses and Messages have no field for it."""
        return b"x-baton-version", self._generation.version.encode()

    async def _join(self, scope: Scope, receive: Receive, send: Send) -> None:
        def write() -> bytes:
            return to_json(self.whole(pieces))

        pieces = [piece async for piece in self._generation.pieces]
        extras = (piece.extras for piece in pieces if piece.extras)
        num_entries = sum(len(each.logprobs) + len(each.prompt_logprobs) for each in extras)
        body = await asyncio.to_thread(write) if num_entries > _MOST_ENTRIES_ON_LOOP else write()
        response = Response(body, media_type="application/json")
        response.raw_headers.append(self._version_header())
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, _: Receive, send: Send) -> None:
        send_body: Send = scope["send_body"]
        pieces, num_left = self._generation.pieces, len(self._generation.jobs)
        piece = await anext(pieces)  # Until the first token, a failure can have its proper status.
        headers = [*_STREAM_HEADERS, self._version_header()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        text = self.opening() + self.events(piece)
        if write_at_once := scope.get("write_at_once"):
            self._generation.shortcut = partial(write_at_once, self.events)
        try:
            while num_left := num_left - (piece.finish_reason is not None):
                if text:
                    await send_body(
                        {"type": "http.response.body", "body": text.encode(), "more_body": True}
                    )
                text = self.events(piece := await anext(pieces))
            text += self.closing()
        except BatonError as error:
            text = self.failure(error)
        finally:
            self._generation.shortcut = None  # It refers to this reply, and collections are rare.
        await send_body({"type": "http.response.body", "body": text.encode()})


def event(content: object, name: str | None = None) -> str:
    # ASCII, because some clients split lines at U+2028 and U+0085 too.
    data = f"data: {to_json(content, ensure_ascii=True).decode()}\n\n"
    return f"event: {name}\n{data}" if name else data
