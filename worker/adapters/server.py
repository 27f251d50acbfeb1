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
from yarl import URL

from baton.runtime.errors import EngineError, RequestError, Unavailable, one_line
from baton.runtime.http_client import ErrorBody, HttpClient, Json, error_message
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
        # Connections are not reused: an idle one would occupy a thread of llama-server, and
        # closing a connection is how a request is cancelled.
        options: Json = {"force_close": True, "timeout": aiohttp.ClientTimeout(sock_connect=5)}
        if url.startswith(UNIX_URL):
            url, options["path"] = "http://localhost", url.removeprefix(UNIX_URL)
        self._http = HttpClient(URL(url), api_key, use_proxy=False, **options)

    async def __aenter__(self) -> Self:
        await self._http.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.__aexit__()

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
        """Yield server-sent events. The caller must stop at the last: reading on raises."""
        async with self._request(path, body) as response:
            partial = b""
            async for data in response.content.iter_any():
                *lines, partial = (partial + data).split(b"\n")
                for field, _, event in (line.partition(b": ") for line in lines):
                    if field == b"error" or event.startswith(b'{"error"'):
                        raise _error_for(_status_of(self._decode(event, ErrorBody, path)), event)
                    if event.strip() == b"[DONE]":
                        raise EngineError("the engine ended its reply with no reason")
                    if field == b"data":
                        yield self._decode(event, body_type, path)
        raise Unavailable("it ended a reply early")

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if body is not None:
            options["headers"] = {**tracing.carrier(), "content-type": "application/json"}
            options["data"] = msgspec.json.encode(body)
        method = "GET" if body is None else "POST"
        try:
            async with self._http.stream(method, path, **options) as response:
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


def _status_of(event: ErrorBody) -> int:
    code = event.error.code if isinstance(event.error, ErrorBody) else event.code
    return code if isinstance(code, int) else 500


def _error_for(status: int, body: bytes) -> Exception:
    message = error_message(body) or "no reason given"
    if status == 400:
        return RequestError(f"the engine refused it: {message}")
    if status == 503:
        return Loading(f"it answers 503 ({message})")
    hint = "; give its key as --engine-api-key" if status == 401 else ""
    return EngineError(f"the engine answered {status}: {message}{hint}")
