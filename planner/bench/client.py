"""Timed requests to any server with OpenAI's API."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import pairwise

import httpx
import msgspec

from baton.planner.bench.exchange import Endpoint, Response
from baton.planner.bench.sse import EventReader
from baton.runtime.errors import Unavailable
from baton.runtime.http_errors import error_message


@dataclass(frozen=True, slots=True)
class BenchServer:
    url: str = field(repr=False)  # Without `/v1`. It may hold a password.
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, object] = field(default_factory=dict)  # None removes a field.
    chat: bool = False
    timeout_s: float = 600  # For each request, from connecting to its last byte.

    def endpoint(self, route: str) -> Endpoint:
        return Endpoint(httpx.URL(f"{self.url.rstrip('/')}/v1/{route}"), self.api_key)

    def refusal(self, response: Response) -> str:
        """The status, and the server's words."""
        body = response.body
        if self.api_key:  # Before the message is cut to length, which could halve the key.
            body = body.replace(self.api_key.encode(errors="replace"), b"***")
        phrase = next((s.phrase for s in HTTPStatus if s == response.status), "no message")
        return f"HTTP {response.status}: {error_message(body) or phrase}"


@dataclass(frozen=True, slots=True)
class BenchRequest:
    prompt: str | Sequence[int]
    max_tokens: int


@dataclass(frozen=True, slots=True)
class RequestResult:
    sent_s: float  # Since the load began. Other times count from here, and include connecting.
    max_tokens: int
    token_times_s: Sequence[float] = ()  # One for each event, which may carry several tokens.
    elapsed_s: float = 0.0
    prompt_tokens: int | None = None  # None: the server reports no usage.
    cached_tokens: int | None = None
    output_tokens: int = 0  # By the server's usage, or else a count of events.
    text: str = ""
    request_id: str | None = None
    error: str | None = None

    @property
    def first_token_s(self) -> float:
        """A reply that failed may have none, and then never will: infinity."""
        return self.token_times_s[0] if self.token_times_s else float("inf")

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.token_times_s)]

    @property
    def mean_gap_s(self) -> float:
        """By tokens, not events, so that it does not depend on how the server groups them."""
        times_s = self.token_times_s
        return (times_s[-1] - times_s[0]) / max(1, self.output_tokens - 1) if times_s else 0.0


class Client:
    def __init__(self, target: BenchServer) -> None:
        self._target = target
        self._endpoint = target.endpoint("chat/completions" if target.chat else "completions")
        self.started_s = time.perf_counter()

    def now_s(self) -> float:
        return time.perf_counter() - self.started_s

    async def send(self, call: BenchRequest, history: Sequence[str] = ()) -> RequestResult:
        """`history` holds earlier prompts and replies in turn. A failure is a reply too."""
        body, events = self._body(call, history), EventReader()
        response, timeout_s = Response(events.feed), self._target.timeout_s
        sent_s = time.perf_counter()
        try:
            async with asyncio.timeout(timeout_s):
                await self._endpoint.exchange(body, response)
            error = self._fault(response, events)
        except TimeoutError:
            error = events.error or f"timed out after {timeout_s:g} s"
        except Unavailable as unavailable:
            error = str(unavailable)
        if error and self._target.api_key:
            error = error.replace(self._target.api_key, "***")
        usage, times_s = events.usage, events.token_times_s
        details = usage.prompt_tokens_details
        return RequestResult(
            sent_s=sent_s - self.started_s,
            max_tokens=call.max_tokens,
            token_times_s=[time_s - sent_s for time_s in times_s],
            elapsed_s=time.perf_counter() - sent_s,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=details.cached_tokens if details else None,
            output_tokens=usage.completion_tokens or len(times_s),
            text="".join(events.pieces),
            request_id=response.headers.get(b"x-request-id", b"").decode("latin-1") or None,
            error=error,
        )

    def _body(self, call: BenchRequest, history: Sequence[str]) -> bytes:
        body: dict[str, object] = {
            "model": self._target.model,
            "max_tokens": call.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if not isinstance(call.prompt, str):
            if self._target.chat or history:
                raise ValueError("chats and later turns need text, not token ids")
            body["prompt"] = list(call.prompt)
        elif self._target.chat:
            turns, roles = enumerate([*history, call.prompt]), ("user", "assistant")
            body["messages"] = [{"role": roles[n % 2], "content": text} for n, text in turns]
        else:
            body["prompt"] = "".join([*history, call.prompt])
        body |= self._target.extra_body
        return msgspec.json.encode({key: value for key, value in body.items() if value is not None})

    def _fault(self, response: Response, events: EventReader) -> str | None:
        if response.status != 200:
            return self._target.refusal(response)
        if events.error:
            return events.error
        if events.finish_reason in ("error", "abort"):
            return f"the reply ended with finish_reason {events.finish_reason}"
        if response.is_whole and not events.has_events:
            return "the reply is not an event stream"
        if not (events.is_done or (response.is_whole and events.finish_reason)):
            return "the stream was cut short"
        return None if events.token_times_s else "the stream held no tokens"
