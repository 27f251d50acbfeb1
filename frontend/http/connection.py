"""One client's connection: uvicorn's httptools protocol, plus the limits that it lacks.

Stock uvicorn has no option for these documented limits. They apply before the ASGI app is called
or after it has sent its reply, so middleware cannot enforce them either:

- The URL and headers may have 32 KiB and 128 fields. uvicorn buffers an endless header.
- A client has `--client-timeout` to send a request, and may leave a reply unread for as long.
  uvicorn waits forever in both cases.
- `--max-connections` counts only complete requests, and exempts probes and `/admin`. uvicorn's
  `limit_concurrency` counts idle connections too, so they could lock everyone out.
- Requests are not pipelined. uvicorn queues them, and then cannot see their client disconnect.

uvicorn also drops the body of a request that offers an upgrade to HTTP/2, as Java's client does.
The checks run in parser callbacks and in a periodic sweep, so they add no cost to a token.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import httptools
from starlette.exceptions import HTTPException
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from baton.frontend.api.errors import to_response
from baton.frontend.http.auth import PROBES, is_admin
from baton.frontend.http.request_context import new_request_id
from baton.runtime.errors import Overloaded

MAX_HEAD_BYTES, MAX_HEADERS = 32 << 10, 128
_KEEP_ALIVE_S = 75  # Longer than clients and load balancers keep theirs, so that they close first.
_LINGER_S = 2  # How long a refused client has to read its error.


@dataclass(slots=True)
class OpenConnections:
    """All connections of one server. Each is either in `waiting` or in `active`."""

    max_active: int
    client_timeout_s: float
    # The connections that are idle or still sending a request, oldest first, with their deadlines.
    waiting: dict["Connection", float] = field(default_factory=dict)
    # The connections whose request has arrived in full and is being answered.
    active: set["Connection"] = field(default_factory=set)

    def all(self) -> list["Connection"]:
        return [*self.waiting, *self.active]


class _StopParsing(Exception):
    """Raised in a parser callback, which makes `feed_data` raise `HttpParserError`."""


class Connection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, connections: OpenConnections) -> None:
        super().__init__(config, state, app_state={})
        self._open = connections
        self._is_receiving = False  # Whether a request has begun to arrive, and is incomplete.
        self._ignores_input = False  # Whether the last request on this connection has arrived.
        self._head_bytes = 0  # Received since the last body chunk. The parser buffers all of them.
        self._head_without_upgrade = b""  # To be parsed in place of a head that offers an upgrade.
        self._unsent_bytes, self._last_read_s = 0, time.monotonic()

    def enforce_timeouts(self, now_s: float) -> None:
        """Close the connection if its client is too slow to send or to read, or is idle."""
        timeout_s = self._open.client_timeout_s
        if not self.transport.is_closing():
            unsent_bytes = self.transport.get_write_buffer_size()
            if unsent_bytes == 0 or unsent_bytes < self._unsent_bytes:
                self._last_read_s = now_s
            self._unsent_bytes = unsent_bytes
        if now_s - self._last_read_s > timeout_s:
            self.abort()
        elif now_s > self._open.waiting.get(self, now_s):
            if self._is_receiving:
                problem = f"the request took over {timeout_s:g} s to arrive (--client-timeout)"
                self._refuse(HTTPException(408, problem))
            self._close()

    def timeout_keep_alive_handler(self) -> None:
        """uvicorn's idle timer does nothing, because `enforce_timeouts` closes idle connections."""

    def abort(self) -> None:
        """Close at once, discarding unsent bytes. This cancels the connection's request."""
        self._untrack()
        self.transport.abort()

    def shutdown(self) -> None:
        if self._ignores_input and self in self._open.waiting:
            self._close()
        elif not self.transport.is_closing():
            super().shutdown()

    # The event loop calls the next four methods.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._mark_waiting(self._open.client_timeout_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._untrack()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._last_read_s = time.monotonic()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        self._head_bytes += len(data)
        self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            self._refuse(_head_too_large())

    # The parser calls the next four methods, in this order.

    def on_message_begin(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            # This request is pipelined. Drop it, and close after the reply that is in progress.
            self.cycle.keep_alive, self._ignores_input = False, True
            raise _StopParsing
        super().on_message_begin()
        self._is_receiving = True
        self._mark_waiting(self._open.client_timeout_s)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        num_bytes = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        if num_bytes > MAX_HEAD_BYTES or len(self.headers) > MAX_HEADERS:
            self._refuse(_head_too_large())
            raise _StopParsing
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            fields = _format_headers(each for each in self.headers if each[0] != b"upgrade")
            self._head_without_upgrade = b"%s %s HTTP/1.1\r\n%s\r\n" % (method, self.url, fields)
        else:
            super().on_headers_complete()  # This starts the ASGI app.

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
        self._head_bytes, path = 0, self.scope["path"]
        if self.cycle.response_complete:  # The app refused it before the body had arrived.
            self._mark_waiting(_KEEP_ALIVE_S)
        elif len(self._open.active) < self._open.max_active or path in PROBES or is_admin(path):
            self._untrack()
            self._open.active.add(self)
        else:
            problem = f"this frontend serves {self._open.max_active} at once (--max-connections)"
            self._refuse(Overloaded(problem, retry_after_s=1))
        self._is_receiving = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()  # type: ignore[no-untyped-call,unused-ignore]
        if self in self._open.active:
            self._mark_waiting(_KEEP_ALIVE_S)

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(HTTPException(400, "this is not a valid HTTP/1.1 request"))
        except httptools.HttpParserUpgrade as upgrade:
            # The parser skips the body of an upgrade request. Parse it again as an ordinary one.
            head, self._head_without_upgrade = self._head_without_upgrade, b""
            if head:
                self.parser = httptools.HttpRequestParser(self)
                self._parse(head + data[upgrade.args[0] :])

    def _mark_waiting(self, timeout_s: float) -> None:
        self._untrack()
        self._open.waiting[self] = time.monotonic() + timeout_s

    def _untrack(self) -> None:
        self._open.active.discard(self)
        self._open.waiting.pop(self, None)

    def _close(self) -> None:
        if not self.transport.is_closing():
            self.transport.close()

    def _refuse(self, error: Exception) -> None:
        """Send an error response in place of the app's, and ignore all further input.

        The socket stays open for a moment. Closing it with unread input would send a TCP reset,
        and the client might never see the response.
        """
        was_ignoring, self._ignores_input = self._ignores_input, True
        if was_ignoring or self.transport.is_closing():
            return
        # uvicorn's state for the refused request, if the app has been started for it.
        cycle = self.cycle if self.cycle and self.cycle.scope is self.scope else None
        if cycle and cycle.response_started and (self._is_receiving or self in self._open.active):
            self._close()  # The app has already answered this request.
            return
        if cycle:  # To the app, the client has disconnected.
            cycle.disconnected, cycle.waiting_for_100_continue = True, False
            cycle.message_event.set()
        response = to_response(error, cycle.scope["path"] if cycle else "")
        extra = (b"x-request-id", new_request_id().encode()), (b"connection", b"close")
        head = _format_headers([*response.raw_headers, *extra])
        self.transport.write(STATUS_LINE[response.status_code] + head + b"\r\n" + response.body)
        self.flow.resume_reading()
        self._mark_waiting(min(self._open.client_timeout_s, _LINGER_S))


def _format_headers(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % each for each in headers)


def _head_too_large() -> HTTPException:
    limits = f"{MAX_HEAD_BYTES >> 10} KiB or {MAX_HEADERS} fields"
    return HTTPException(431, f"the URL and headers are over the limit of {limits}")
