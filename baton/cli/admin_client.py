"""The client that `baton status`, `drain`, `role` and `autoscale` use to call `/admin` routes."""

import asyncio
from typing import Any

import aiohttp

from baton.cli.arguments import parse_url
from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.http_client import HttpClient, Json, JsonResponse, describe_failure
from baton.runtime.settings.commands import AdminClientSettings

# This is longer than the frontend waits for a worker, so that the frontend's own error arrives.
_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=10)


class AdminClient:
    """Its calls block, so they cannot be made on a running event loop."""

    def __init__(self, settings: AdminClientSettings) -> None:
        key = settings.admin_key or next(iter(settings.api_key), None)
        self._http = HttpClient(parse_url(settings.url), key, timeout=_TIMEOUT)
        self.url = self._http.url

    def get(self, path: str, **query: int) -> Json:
        return self.send("GET", path, None, **query)

    def send(self, method: str, path: str, content: Json | None = None, **query: int) -> Json:
        """Raises `Unavailable` if a retry could succeed, and `SettingsError` if it could not."""
        response = asyncio.run(self._fetch(method, f"/admin/{path}", json=content, params=query))
        is_baton = "x-request-id" in response.headers
        if response.is_success and is_baton and isinstance(response.json, dict):
            return response.json
        problem = response.error_message if is_baton else ""
        if response.status == 401:
            problem = "give the frontend's key as --admin-key, or in BATON_ADMIN_KEY"
            if self._http.auth_headers:
                problem = f"the key is wrong; {problem}"
        error_type = Unavailable if response.status >= 500 else SettingsError
        if problem:
            raise error_type(f"{self.url} refused the request: {problem}")
        status = f"HTTP {response.status}"
        raise error_type(f"{self.url} is not a Baton frontend ({status}); check --url")

    async def _fetch(self, method: str, path: str, **options: Any) -> JsonResponse:
        try:
            async with self._http as http:
                return await http.fetch(method, path, **options)
        except aiohttp.ClientConnectorCertificateError as error:
            raise SettingsError(
                f"the certificate of {self.url} is not trusted ({describe_failure(error)}); "
                "if a private CA signed it, name that CA's file in SSL_CERT_FILE"
            ) from error
        except aiohttp.ClientError as error:
            raise Unavailable(
                f"no frontend answers at {self.url} ({describe_failure(error)}); start one, or "
                "give its --url, with https:// if it has a certificate"
            ) from error
