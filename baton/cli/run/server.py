"""The server that `baton run` talks to."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx

from baton.cli.admin_client import authorities
from baton.cli.arguments import parse_url
from baton.runtime.errors import RequestError, SettingsError, Unavailable, one_line
from baton.runtime.host.network import is_loopback

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    key: str | None
    model: str | None  # None: the only one that it has.
    is_own: bool = False  # Whether it runs in this process.

    @property
    def public_url(self) -> str | None:
        """Without a password. None if it is this process's own, whose port means nothing."""
        return None if self.is_own else str(parse_url(self.url).copy_with(userinfo=b""))

    def client_options(self) -> Json:
        url = parse_url(self.url)
        return {
            "base_url": url,
            "headers": {b"authorization": f"Bearer {self.key}".encode()} if self.key else None,
            "timeout": httpx.Timeout(None, connect=10),  # A prompt may take minutes.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=None),
            "verify": authorities() if url.scheme == "https" else True,
            "trust_env": not is_loopback(url.host),
        }

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            shown = parse_url(self.url).copy_with(userinfo=b"")
            raise Unavailable(f"{shown} does not answer ({one_line(error)})") from error

    def stream_chat(self, http: httpx.Client, body: Json) -> Generator[Json]:
        """Its chunks. Closing this cancels the request."""
        body = body | {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self.reaching(), http.stream("POST", "/v1/chat/completions", json=body) as response:
            if not response.is_success:
                response.read()
                raise refusal(response)
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data:"):
                    if "error" in (chunk := json.loads(line[5:])):
                        raise Unavailable(chunk["error"]["message"])
                    yield chunk
        raise Unavailable("the reply broke off")


def refusal(response: httpx.Response) -> Exception:
    problem = f"the server answered HTTP {response.status_code}; check --url"
    with suppress(ValueError, LookupError, TypeError):
        problem = response.json()["error"]["message"]
    if response.status_code in (401, 403, 404):
        return SettingsError(problem)
    return RequestError(problem) if response.status_code in (400, 413) else Unavailable(problem)
