"""A frontend's `/admin` routes, as commands call them."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from baton.cli.arguments import parse_url
from baton.runtime.errors import SettingsError, Unavailable, one_line
from baton.runtime.host.network import is_loopback
from baton.runtime.settings.commands import AdminClientSettings

Json = dict[str, Any]

_TIMEOUT_S = 10.0  # Longer than the frontend waits for a worker, so that its reason is heard.


@dataclass(frozen=True, slots=True)
class AdminClient:
    url: str  # Without credentials, so that it may be shown.
    http: httpx.Client

    def get(self, path: str, **query: int) -> Json:
        return self.send("GET", path, None, **query)

    def send(self, method: str, path: str, content: Json | None = None, **query: int) -> Json:
        """Raises `Unavailable` for what may pass by itself, and `SettingsError` for the rest."""
        try:
            response = self.http.request(method, f"/admin/{path}", json=content, params=query)
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise SettingsError(
                    f"the certificate of {self.url} is not trusted ({one_line(error)}); "
                    "if a private CA signed it, name that CA's file in SSL_CERT_FILE"
                ) from error
            raise Unavailable(
                f"no frontend answers at {self.url} ({one_line(error)}); start one, or give "
                "its --url, with https:// if it has a certificate"
            ) from error
        try:
            body = response.json()
            if response.is_success and "x-request-id" in response.headers:
                return dict(body)
            problem = body["error"]["message"]
        except (ValueError, LookupError, TypeError):
            problem = None
        if response.status_code == 401:
            problem = "give the frontend's key as --admin-key, or in BATON_ADMIN_KEY"
            if "authorization" in self.http.headers:
                problem = f"that is not the key; {problem}"
        kind = Unavailable if response.is_server_error else SettingsError
        if problem is None:
            status = f"HTTP {response.status_code}"
            raise kind(f"{self.url} is no frontend of Baton's ({status}); check --url")
        raise kind(f"{self.url} refused: {problem}")


@contextmanager
def open_admin(settings: AdminClientSettings) -> Iterator[AdminClient]:
    url, key = parse_url(settings.url), settings.admin_key or next(iter(settings.api_key), None)
    with httpx.Client(
        base_url=url,
        headers={b"authorization": f"Bearer {key}".encode()} if key else None,
        timeout=_TIMEOUT_S,
        verify=authorities() if url.scheme == "https" else True,
        trust_env=not is_loopback(url.host),  # A proxy would dial its own loopback.
    ) as http:
        yield AdminClient(str(url.copy_with(userinfo=b"")), http)


def authorities() -> ssl.SSLContext:
    """Made apart from the client, which ignores SSL_CERT_FILE when it ignores proxies."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise SettingsError(
            f"SSL_CERT_FILE cannot be used ({os.environ.get('SSL_CERT_FILE')}): {one_line(error)}"
        ) from error
