"""The HTTP client for an external engine's server (vLLM or llama-server).

This is the one place where that server's errors are translated into Baton's.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from baton.runtime.errors import EngineError, RequestError, Unavailable, one_line
from baton.runtime.http_client import Json, error_message
from baton.runtime.telemetry import tracing

Body = TypeVar("Body")

UNIX_URL = "unix://localhost"  # The path of a Unix socket follows.

_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=5)


class Loading(Unavailable):
    """The server answers 503, as it does while it loads its model."""


class Silent(Unavailable):
    """The connection or the health check timed out."""


class Server:
    """An external engine's server, at an HTTP URL or on a Unix socket.

    A call raises `Unavailable` if the server cannot be reached, `RequestError` if it answers 400,
    and `EngineError` for any other failure.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self._socket_file = url.removeprefix(UNIX_URL) if url.startswith(UNIX_URL) else None
        self._base_url = "http://localhost" if self._socket_file else url
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        # Connections are not reused: an idle one would occupy a thread of llama-server, and
        # closing a connection is how a request is cancelled.
        connector = (
            aiohttp.UnixConnector(self._socket_file, limit=0, force_close=True)
            if self._socket_file
            else aiohttp.TCPConnector(limit=0, force_close=True)
        )
        timeout = aiohttp.ClientTimeout(sock_connect=5)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def check_health(self) -> None:
        async with self._request("/health", None, timeout=_HEALTH_TIMEOUT):
            pass

    async def call(self, path: str, body_type: type[Body], body: Json | None = None) -> Body:
        async with self._request(path, body) as response:
            return self._decode(await response.read(), body_type, path)

    async def samples(self, *prefixes: str) -> list[Sample]:
        """Fetch the metrics whose names have these prefixes. vLLM has too many to parse all."""
        async with self._request("/metrics", None) as response:
            lines = (await response.text(errors="replace")).splitlines(keepends=True)
        wanted = "".join(line for line in lines if line.startswith(prefixes))
        try:
            return [s for family in text_string_to_metric_families(wanted) for s in family.samples]
        except ValueError as error:
            raise EngineError(f"the engine's /metrics is garbled: {one_line(error)}") from error

    async def events(self, path: str, body_type: type[Body], body: Json) -> AsyncGenerator[Body]:
        """Yield server-sent events until the caller stops reading.

        The caller must stop at the event that finishes the reply. If the stream ends before
        that, the reply is incomplete, and this raises.
        """
        async with self._request(path, body) as response:
            partial = b""
            async for data in response.content.iter_any():
                *lines, partial = (partial + data).split(b"\n")
                for field, _, event in (line.partition(b": ") for line in lines):
                    if field == b"error" or event.startswith(b'{"error"'):
                        raise _error_for(self._decode(event, _ErrorEvent, path).status, event)
                    if event.strip() == b"[DONE]":
                        raise EngineError("the engine ended its reply with no reason")
                    if field == b"data":
                        yield self._decode(event, body_type, path)
        raise Unavailable("it ended a reply early")

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = self._headers
        if body is not None:
            headers = {**headers, **tracing.carrier(), "content-type": "application/json"}
            options["data"] = msgspec.json.encode(body)
        method, url = "GET" if body is None else "POST", self._base_url + path
        try:
            async with self._session.request(
                method, url, headers=headers, allow_redirects=False, **options
            ) as response:
                if response.status != 200:
                    raise _error_for(response.status, await response.read())
                yield response
        except TimeoutError:
            raise Silent("it does not answer") from None
        except aiohttp.ClientError as error:
            cause = error.strerror if isinstance(error, OSError) else None
            raise Unavailable(cause or one_line(error)) from error

    def _decode(self, data: bytes, body_type: type[Body], path: str) -> Body:
        try:
            return msgspec.json.decode(data, type=body_type)
        except (ValueError, RecursionError) as error:
            raise EngineError(f"the engine's {path} gave something else: {error}") from error


class _ErrorCode(msgspec.Struct):
    code: int | str | None = None


class _ErrorEvent(_ErrorCode):
    error: _ErrorCode | str | None = None

    @property
    def status(self) -> int:
        code = self.error.code if isinstance(self.error, _ErrorCode) else self.code
        return code if isinstance(code, int) else 500


def _error_for(status: int, body: bytes) -> Exception:
    message = error_message(body) or "no reason given"
    if status == 400:
        return RequestError(f"the engine refused it: {message}")
    if status == 503:
        return Loading(f"it answers 503 ({message})")
    hint = "; give its key as --engine-api-key" if status == 401 else ""
    return EngineError(f"the engine answered {status}: {message}{hint}")
