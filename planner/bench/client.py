"""Sends one streamed request to an OpenAI-compatible server, and times its tokens."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import responses
from itertools import cycle, pairwise
from typing import cast

import aiohttp
import msgspec
from yarl import URL

from baton.planner.bench.sse import EventReader
from baton.runtime.http_client import HttpClient, describe_failure, error_message, public_url

Prompt = str | Sequence[int]  # Chats and conversations of several turns need text.


@dataclass(frozen=True, slots=True)
class BenchServer:
    url: str = field(repr=False)  # Without `/v1`. It may contain a password.
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, object] = field(default_factory=dict)  # None removes a field.
    chat: bool = False
    timeout_s: float = 600  # For each request, from connecting to its last byte.

    @property
    def public_url(self) -> str:
        return public_url(URL(self.url))

    def client(self) -> HttpClient:
        """Each request gets a new connection. No proxy is used, because it would be timed too."""
        return HttpClient(URL(self.url), self.api_key, use_proxy=False, force_close=True)


@dataclass(frozen=True, slots=True)
class BenchRequest:
    prompt: Prompt
    max_tokens: int


@dataclass(frozen=True, slots=True)
class RequestResult:
    sent_s: float  # Since the run began. The other times count from here, and include connecting.
    max_tokens: int
    token_times_s: Sequence[float] = ()  # One for each event, which may carry several tokens.
    elapsed_s: float = 0.0
    prompt_tokens: int | None = None  # None if the server reports no usage.
    cached_tokens: int | None = None
    output_tokens: int = 0  # From the server's usage, or else the number of events.
    text: str = ""
    request_id: str | None = None
    error: str | None = None

    @property
    def first_token_s(self) -> float:
        """The time to first token, or infinity if the request failed before one."""
        return self.token_times_s[0] if self.token_times_s else float("inf")

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.token_times_s)]

    @property
    def mean_gap_s(self) -> float:
        """The mean ITL per token, which does not depend on how tokens are grouped in events."""
        times_s = self.token_times_s
        return (times_s[-1] - times_s[0]) / max(1, self.output_tokens - 1) if times_s else 0.0


class BenchClient:
    def __init__(self, server: BenchServer, http: HttpClient) -> None:
        self._server, self._http = server, http
        self._route = "/v1/chat/completions" if server.chat else "/v1/completions"
        self._started_s = time.perf_counter()

    def now_s(self) -> float:
        return time.perf_counter() - self._started_s

    async def send_turns(self, turns: Sequence[BenchRequest]) -> AsyncIterator[RequestResult]:
        """Yield each turn's result. A failure is not retried, and fails the later turns too."""
        history, has_failed = list[Prompt](), False
        for turn in turns:
            if has_failed:
                yield RequestResult(self.now_s(), turn.max_tokens, error="an earlier turn failed")
                continue
            yield (reply := await self._send(self._body(turn, history), turn.max_tokens))
            history += [turn.prompt, reply.text]
            has_failed = reply.error is not None

    async def _send(self, data: bytes, max_tokens: int) -> RequestResult:
        body = aiohttp.BytesPayload(data, content_type="application/json")
        events, request_id, timeout_s = EventReader(), None, self._server.timeout_s
        sent_s = time.perf_counter()
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._http.stream("POST", self._route, data=body) as response,
            ):
                request_id = response.headers.get("x-request-id")
                if response.status == 200:
                    error = await _read_events(response, events)
                else:
                    error = await self._http_error(response)
        except aiohttp.ClientError as failure:
            error = connection_error(failure)
        except TimeoutError:
            error = events.error or f"timed out after {timeout_s:g} s"
        if error and self._server.api_key:
            error = error.replace(self._server.api_key, "***")
        usage, times_s = events.usage, events.token_times_s
        details = usage.prompt_tokens_details
        return RequestResult(
            sent_s=sent_s - self._started_s,
            max_tokens=max_tokens,
            token_times_s=[time_s - sent_s for time_s in times_s],
            elapsed_s=time.perf_counter() - sent_s,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=details.cached_tokens if details else None,
            output_tokens=usage.completion_tokens or len(times_s),
            text="".join(events.texts),
            request_id=request_id,
            error=error,
        )

    def _body(self, request: BenchRequest, history: Sequence[Prompt]) -> bytes:
        body: dict[str, object] = {
            "model": self._server.model,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        parts = [*history, request.prompt]
        if self._server.chat:
            roles = cycle(["user", "assistant"])
            body["messages"] = [{"role": next(roles), "content": text} for text in parts]
        elif history or isinstance(request.prompt, str):
            body["prompt"] = "".join(cast(list[str], parts))
        else:
            body["prompt"] = list(request.prompt)
        body |= self._server.extra_body
        return msgspec.json.encode({key: value for key, value in body.items() if value is not None})

    async def _http_error(self, response: aiohttp.ClientResponse) -> str:
        body = b""
        with suppress(aiohttp.ClientError):  # The status is worth reporting even with no body.
            body = await response.read()
        if key := self._server.api_key:  # Redact before truncating, which could cut the key in two.
            body = body.replace(key.encode(), b"***")
        phrase = responses.get(response.status, "no message")
        return f"HTTP {response.status}: {error_message(body) or phrase}"


async def _read_events(response: aiohttp.ClientResponse, events: EventReader) -> str | None:
    """Feed the body to `events`, and return what was wrong with the stream, if anything."""
    is_complete = True
    try:
        while data := await response.content.readany():
            events.feed(data)
    except aiohttp.ClientError:
        is_complete = False
    if events.error:
        return events.error
    if events.finish_reason in ("error", "abort"):
        return f"the reply ended with finish_reason {events.finish_reason}"
    if is_complete and not events.has_events:
        return "the reply is not an event stream"
    if not (events.is_done or (is_complete and events.finish_reason)):
        return "the stream was cut short"
    return None if events.token_times_s else "the stream held no tokens"


def connection_error(error: aiohttp.ClientError) -> str:
    """Describe a request that did not get as far as a status line."""
    if isinstance(error, aiohttp.ClientResponseError):
        return "the reply is not HTTP"
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.InvalidURL):
        return f"cannot connect: {describe_failure(error)}"
    return "the connection closed before any reply"
