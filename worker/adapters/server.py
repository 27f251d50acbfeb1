"""HTTP to an engine's server, and the one place where its errors become ours."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from baton.runtime.errors import EngineError, RequestError, Unavailable, one_line
from baton.runtime.http_errors import error_message
from baton.runtime.telemetry import tracing

Json = dict[str, Any]
Reply = TypeVar("Reply")

UNIX_URL = "unix://localhost"  # The path of a Unix socket follows.

_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=5)


class Loading(Unavailable):
    """The server answers, but has no model to offer."""


class Silent(Unavailable):
    pass


class Server:
    """Calls raise `Unavailable` if it is away, and else `RequestError` or `EngineError`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self._socket_file = url.removeprefix(UNIX_URL) if url.startswith(UNIX_URL) else None
        self._base_url = "http://localhost" if self._socket_file else url
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        # An idle connection would hold one of llama-server's threads, and closing one cancels.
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

    async def call(self, path: str, kind: type[Reply], body: Json | None = None) -> Reply:
        async with self._request(path, body) as response:
            return self._decode(await response.read(), kind, path)

    async def samples(self, *prefixes: str) -> list[Sample]:
        """Of its metrics. Only the wanted lines are parsed, since vLLM has thousands."""
        async with self._request("/metrics", None) as response:
            lines = (await response.text(errors="replace")).splitlines(keepends=True)
        wanted = "".join(line for line in lines if line.startswith(prefixes))
        try:
            return [s for family in text_string_to_metric_families(wanted) for s in family.samples]
        except ValueError as error:
            raise EngineError(f"the engine's /metrics is garbled: {one_line(error)}") from error

    async def events(self, path: str, kind: type[Reply], body: Json) -> AsyncGenerator[Reply]:
        """For a reader that stops at the last one it needs: an end before that is a loss."""
        async with self._request(path, body) as response:
            partial = b""
            async for data in response.content.iter_any():
                *lines, partial = (partial + data).split(b"\n")
                for field, _, event in (line.partition(b": ") for line in lines):
                    if field == b"error" or event.startswith(b'{"error"'):
                        raise _failure(self._decode(event, _Failed, path).status, event)
                    if event.strip() == b"[DONE]":
                        raise EngineError("the engine ended its reply with no reason")
                    if field == b"data":
                        yield self._decode(event, kind, path)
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
                    raise _failure(response.status, await response.read())
                yield response
        except TimeoutError:
            raise Silent("it does not answer") from None
        except aiohttp.ClientError as error:
            cause = error.strerror if isinstance(error, OSError) else None
            raise Unavailable(cause or one_line(error)) from error

    def _decode(self, data: bytes, kind: type[Reply], path: str) -> Reply:
        try:
            return msgspec.json.decode(data, type=kind)
        except (ValueError, RecursionError) as error:
            raise EngineError(f"the engine's {path} gave something else: {error}") from error


class _Problem(msgspec.Struct):
    code: int | str | None = None


class _Failed(_Problem):
    error: _Problem | str | None = None

    @property
    def status(self) -> int:
        code = self.error.code if isinstance(self.error, _Problem) else self.code
        return code if isinstance(code, int) else 500


def _failure(status: int, body: bytes) -> Exception:
    message = error_message(body) or "no reason given"
    if status == 400:
        return RequestError(f"the engine refused it: {message}")
    if status == 503:
        return Loading(f"it answers 503 ({message})")
    hint = "; give its key as --engine-api-key" if status == 401 else ""
    return EngineError(f"the engine answered {status}: {message}{hint}")
