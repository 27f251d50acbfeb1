"""One HTTP exchange on a connection of its own.

Load often shares cores with the server that it measures, and httpx spends about 100 µs on a chunk.
"""

import asyncio
import base64
import functools
import os
import ssl
from collections.abc import Callable

import httptools
import httpx

from baton.runtime.errors import Unavailable, one_line

_MAX_BODY_BYTES = 1 << 24


class Response(asyncio.Protocol):
    """A successful reply's body goes to `sink` as it arrives, and any other is kept in `body`."""

    def __init__(self, sink: Callable[[bytes], None] | None = None) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.is_whole = False
        self.ended = asyncio.Event()
        self.is_garbled = False
        self._sink = sink
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.is_garbled = not self.is_whole
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        # A body of no stated length ends with its connection.
        if self.status and not {b"content-length", b"transfer-encoding"} & self.headers.keys():
            self.is_whole = exc is None
        self.ended.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self._sink and self.status == 200:
            self._sink(data)
        elif len(self.body) < _MAX_BODY_BYTES:
            self.body += data

    def on_message_complete(self) -> None:
        if self.status >= 200:  # The real reply follows a 1xx.
            self.is_whole = True
            self.ended.set()


class Endpoint:
    """A GET, or a POST of JSON, to one URL. It never goes through a proxy, which would be timed."""

    def __init__(self, url: httpx.URL, api_key: str | None) -> None:
        self._host = url.raw_host.decode()
        self._tls = _tls_context() if url.scheme == "https" else None
        self._port = url.port or (443 if self._tls else 80)
        lines = [b"%b HTTP/1.1" % url.raw_path, b"Host: " + url.netloc, b"Connection: close"]
        if url.userinfo:
            pair = f"{url.username}:{url.password}".encode()
            lines.append(b"Authorization: Basic " + base64.b64encode(pair))
        elif api_key:
            lines.append(b"Authorization: Bearer " + os.fsencode(api_key))
        self._head = b"\r\n".join([*lines, b"User-Agent: baton-bench"])

    async def exchange(self, body: bytes | None, response: Response) -> None:
        """Fill `response`, whose body may be cut short.

        Raises:
            Unavailable: Not even a status came.
        """
        if body is None:
            request = b"GET %b\r\n\r\n" % self._head
        else:
            form = b"POST %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
            request = form % (self._head, len(body), body)
        try:
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: response, self._host, self._port, ssl=self._tls
            )
        except (OSError, UnicodeError) as error:
            raise Unavailable(f"cannot connect: {_reason(error)}") from error
        try:
            if not transport.is_closing():
                transport.write(request)
            await response.ended.wait()
        finally:
            transport.abort()
        if not response.status:
            garbled, closed = "the reply is not HTTP", "the connection closed before any reply"
            raise Unavailable(garbled if response.is_garbled else closed)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Loading the authorities takes tens of milliseconds. SSL_CERT_FILE may name others."""
    return httpx.create_ssl_context()


def _reason(error: OSError | UnicodeError) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or error.reason or one_line(error)}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return one_line(error)
