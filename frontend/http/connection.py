"""One client's connection: uvicorn's HTTP, with the limits that it does not have.

They are kept by the parser's callbacks and by a periodic `check`, so a token pays nothing for them.
"""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from typing import NoReturn

import httptools
from starlette.exceptions import HTTPException
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from baton.frontend.api.errors import to_response
from baton.frontend.http.auth import PROBES, is_admin
from baton.runtime.errors import Overloaded

MAX_HEAD_BYTES, MAX_HEADERS = 32 << 10, 128
KEEP_ALIVE_S = 75  # Longer than clients and load balancers keep theirs, so that they close first.


@dataclass(slots=True)
class Clients:
    """What the connections of one server share. Each is in `waiting` or in `served`."""

    max_served: int
    timeout_s: float
    # Those that have not sent a whole request, longest there first, each with its deadline.
    waiting: dict["Connection", float] = field(default_factory=dict)
    served: set["Connection"] = field(default_factory=set)
    is_draining: bool = False

    def all(self) -> list["Connection"]:
        return [*self.waiting, *self.served]


class _StopParsing(Exception):
    pass


class Connection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, clients: Clients) -> None:
        super().__init__(config, state, app_state={})
        self._clients = clients
        self._is_receiving = False
        self._is_deaf = False  # Its last request has come, and whatever follows is dropped.
        self._head_bytes = 0  # Since the last piece of a body: the parser keeps them all.
        self._plain_head = b""  # Of a request that asked for an upgrade, to be parsed again.
        self._unread_bytes, self._read_at = 0, time.monotonic()

    def check(self, now: float) -> None:
        """End it if its client is too slow to send or to read."""
        timeout_s = self._clients.timeout_s
        if not self.transport.is_closing():
            unread_bytes = self.transport.get_write_buffer_size()
            if unread_bytes == 0 or unread_bytes < self._unread_bytes:
                self._read_at = now
            self._unread_bytes = unread_bytes
        if now - self._read_at > timeout_s:
            self.drop()
        elif now > self._clients.waiting.get(self, now):
            if self._is_receiving:
                problem = f"the request took over {timeout_s:g} s to arrive (--client-timeout)"
                self._refuse(HTTPException(408, problem))
            self._close()

    def has_unsent_bytes(self) -> bool:
        """A closed connection is not waited for beyond that: over TLS, it awaits its client."""
        return self.transport.get_write_buffer_size() > 0

    def drop(self) -> None:
        """At once, with whatever is still unsent. Its request is cancelled."""
        self._forget()
        self.transport.abort()

    def close_after_reply(self) -> None:
        """Only where the reply can still say so, or its client might send another meanwhile."""
        if self.cycle and not self.cycle.response_started:
            self.cycle.keep_alive = False

    def shutdown(self) -> None:
        if self._is_deaf and self in self._clients.waiting:
            self._close()
        elif not self.transport.is_closing():
            super().shutdown()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait(self._clients.timeout_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._unset_keepalive_if_required()  # After an error, uvicorn would leave it for 75 s.
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            self._refuse(_head_too_large())

    def on_message_begin(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            # uvicorn would queue such requests without bound, and miss their client's leaving.
            self.cycle.keep_alive, self._is_deaf = False, True
            raise _StopParsing
        super().on_message_begin()
        self._is_receiving = True
        self._wait(self._clients.timeout_s)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        num_bytes = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        if num_bytes > MAX_HEAD_BYTES or len(self.headers) > MAX_HEADERS:
            self._stop_with(_head_too_large())
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            fields = (b"%s: %s\r\n" % each for each in self.headers if each[0] != b"upgrade")
            self._plain_head = b"%s %s HTTP/1.1\r\n%s\r\n" % (method, self.url, b"".join(fields))
            return
        super().on_headers_complete()
        if self._clients.is_draining:
            self.close_after_reply()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        clients, path = self._clients, self.scope["path"]
        self._head_bytes = 0
        if self.cycle.response_complete:  # It was refused before its body had come.
            self._wait(KEEP_ALIVE_S)
        elif len(clients.served) < clients.max_served or path in PROBES or is_admin(path):
            clients.waiting.pop(self, None)
            clients.served.add(self)
        else:
            problem = f"this frontend serves {clients.max_served} at once (--max-connections)"
            self._refuse(Overloaded(problem, retry_after_s=1))
        self._is_receiving = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()  # type: ignore[no-untyped-call,unused-ignore]
        if self in self._clients.served:
            self._wait(KEEP_ALIVE_S)

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(HTTPException(400, "this is not a valid HTTP/1.1 request"))
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with each request, and the parser then skips the body.
            head, self._plain_head = self._plain_head, b""
            if head:
                self.parser = httptools.HttpRequestParser(self)
                self._parse(head + data[upgrade.args[0] :])

    def _wait(self, seconds: float) -> None:
        self._forget()
        self._clients.waiting[self] = time.monotonic() + seconds

    def _forget(self) -> None:
        self._clients.served.discard(self)
        self._clients.waiting.pop(self, None)

    def _close(self) -> None:
        if not self.transport.is_closing():
            self.transport.close()

    def _stop_with(self, error: Exception) -> NoReturn:
        self._refuse(error)
        raise _StopParsing

    def _refuse(self, error: Exception) -> None:
        """Answer in the app's place.

        The client is left to close: with its bytes unread, closing would reset the connection,
        and it might never see the answer.
        """
        was_deaf, self._is_deaf = self._is_deaf, True
        if was_deaf or self.transport.is_closing():
            return
        cycle = self.cycle if self.cycle and self.cycle.scope is self.scope else None
        if (
            cycle
            and cycle.response_started
            and (self._is_receiving or self in self._clients.served)
        ):
            self._close()  # This request has an answer already.
            return
        if cycle:
            cycle.disconnected, cycle.waiting_for_100_continue = True, False
            cycle.message_event.set()
        response = to_response(error, cycle.scope["path"] if cycle else "")
        ours = (b"x-request-id", secrets.token_hex(12).encode()), (b"connection", b"close")
        head = b"".join(b"%s: %s\r\n" % each for each in (*response.raw_headers, *ours))
        self.transport.write(STATUS_LINE[response.status_code] + head + b"\r\n" + response.body)
        self.flow.resume_reading()
        self._wait(min(self._clients.timeout_s, 2))


def _head_too_large() -> HTTPException:
    limits = f"{MAX_HEAD_BYTES >> 10} KiB or {MAX_HEADERS} fields"
    return HTTPException(431, f"the URL and headers are over the limit of {limits}")
