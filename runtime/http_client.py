"""The HTTP client that Baton's commands use, and the reading of another server's errors.

It is built on aiohttp, which takes about a third of httpx's CPU time per streamed event. That
matters to `baton bench`, which often shares cores with the server that it measures.
"""

import base64
import json
import os
import ssl
import urllib.request
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from baton.runtime.errors import SettingsError, one_line
from baton.runtime.host.network import is_loopback

Json = dict[str, Any]

_MAX_MESSAGE_LENGTH = 300


@dataclass(frozen=True, slots=True)
class JsonResponse:
    status: int
    headers: Mapping[str, str]
    json: Any  # None if the body is not JSON.
    error_message: str  # Empty unless the status is an error and the body explains it.

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


class HttpClient:
    """Sends requests to one server, inside `async with`. It never follows a redirect.

    A user and password in the URL are sent as basic authentication, in place of `api_key`.
    Proxy variables apply unless the server is on loopback or `use_proxy` is false.
    `connector_options` go to aiohttp's connector, which uses a Unix socket if they have a `path`.
    """

    def __init__(
        self,
        url: URL,
        api_key: str | None = None,
        *,
        timeout: aiohttp.ClientTimeout | None = None,
        use_proxy: bool = True,
        **connector_options: Any,
    ) -> None:
        self.url = public_url(url)
        self.auth_headers = _auth_headers(url, api_key)
        self._proxy = _proxy_for(url) if use_proxy else None
        self._timeout = timeout or aiohttp.ClientTimeout()
        self._connector_options = connector_options
        if url.scheme == "https" and "ssl" not in connector_options:
            connector_options["ssl"] = _tls_context()

    async def __aenter__(self) -> Self:
        options = self._connector_options
        connector = aiohttp.UnixConnector if "path" in options else aiohttp.TCPConnector
        self._session = aiohttp.ClientSession(
            connector=connector(limit=0, **options),
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],  # Compression would hold back streamed events.
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def stream(
        self, method: str, path: str, **options: Any
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Start a request, and leave its body to the caller. `path` must be percent-encoded."""
        # The key is not a default header of the session, because those also reach the proxy.
        options["headers"] = self.auth_headers | options.get("headers", {})
        url = URL(self.url + path, encoded=True)
        options |= {"proxy": self._proxy, "allow_redirects": False}
        return self._session.request(method, url, **options)

    async def fetch(self, method: str, path: str, **options: Any) -> JsonResponse:
        async with self.stream(method, path, **options) as response:
            return await read_json(response)


async def read_json(response: aiohttp.ClientResponse) -> JsonResponse:
    body = await response.read()
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        parsed = None
    message = "" if response.ok else error_message(body, max_length=None)
    return JsonResponse(response.status, response.headers, parsed, message)


def public_url(url: URL) -> str:
    """The URL without its user and password, so that it can be shown or stored."""
    return str(url.with_user(None)).rstrip("/")


def describe_failure(error: Exception) -> str:
    """Say in a few words why a request failed, for example "connection refused"."""
    if isinstance(error, aiohttp.ClientResponseError):  # Its full text may hold a proxy's password.
        return " ".join(error.message.split())
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or error.reason or one_line(error)}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return one_line(error)


class ErrorBody(msgspec.Struct):
    """OpenAI and llama.cpp nest the message in `error`, vLLM may not, and FastAPI uses `detail`."""

    error: "ErrorBody | str | None" = None
    message: str | None = None
    detail: object = None
    code: object = None

    def __str__(self) -> str:
        return str(self.error or self.message or self.detail or "")


def error_message(body: bytes, max_length: int | None = _MAX_MESSAGE_LENGTH) -> str:
    """The message of a JSON error body, on one line. It is empty for any other body."""
    try:
        error = msgspec.json.decode(body, type=ErrorBody)
    except (ValueError, RecursionError):
        return ""
    return " ".join(str(error).split())[:max_length]


def _auth_headers(url: URL, api_key: str | None) -> dict[str, str]:
    if url.user or url.password:
        credentials = f"{url.user or ''}:{url.password or ''}".encode()
        return {"Authorization": f"Basic {base64.b64encode(credentials).decode()}"}
    if api_key and not api_key.isprintable():
        raise SettingsError("the API key contains a line break or another control character")
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def _proxy_for(url: URL) -> str | None:
    """aiohttp's `trust_env` is not used: it ignores ALL_PROXY, and adds passwords from .netrc."""
    # A proxy would connect to its own loopback, not to ours.
    if is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _tls_context() -> ssl.SSLContext:
    """OpenSSL reads SSL_CERT_FILE by itself, but would silently ignore a file that is missing."""
    ca_file = os.environ.get("SSL_CERT_FILE") or None
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        problem = one_line(error)
        raise SettingsError(f"SSL_CERT_FILE cannot be used ({ca_file}): {problem}") from error
