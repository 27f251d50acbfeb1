"""Closed-loop load for any server with OpenAI's completions API."""

import asyncio
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import httpx

from baton.runtime.errors import Unavailable


@dataclass(frozen=True, slots=True)
class Workload:
    prompts: Sequence[Sequence[int]]
    max_tokens: int
    concurrency: int


@dataclass(frozen=True, slots=True)
class Reply:
    first_token_s: float
    output_tokens: int  # By the server's own usage report.


@dataclass(frozen=True, slots=True)
class Measurement:
    replies: Sequence[Reply]
    duration_s: float

    @property
    def output_tokens_per_s(self) -> float:
        return sum(reply.output_tokens for reply in self.replies) / self.duration_s

    @property
    def median_first_token_s(self) -> float:
        return statistics.median(reply.first_token_s for reply in self.replies)


async def measure(url: str, workload: Workload) -> Measurement:
    """Stream greedy replies of full length. A request that fails or falls short fails the run."""
    prompts, replies = iter(workload.prompts), list[Reply]()

    async def client(http: httpx.AsyncClient, prompts: Iterator[Sequence[int]]) -> None:
        for prompt in prompts:
            replies.append(await _complete(http, prompt, workload.max_tokens))

    # A connection for each request, since servers differ in when they drop an idle one.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
        started = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for _ in range(workload.concurrency):
                group.create_task(client(http, prompts))
        return Measurement(replies, time.perf_counter() - started)


async def _complete(http: httpx.AsyncClient, prompt: Sequence[int], max_tokens: int) -> Reply:
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, first_token_s, last = time.perf_counter(), 0.0, "{}"
    async with http.stream("POST", "/v1/completions", json=body) as response:
        if response.is_error:
            raise Unavailable(f"HTTP {response.status_code}: {(await response.aread()).decode()}")
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                first_token_s = first_token_s or time.perf_counter() - started
                last = line.removeprefix("data: ")
    if (json.loads(last).get("usage") or {}).get("completion_tokens") != max_tokens:
        raise Unavailable(f"a reply of {max_tokens} tokens ended with {last}")
    return Reply(first_token_s, max_tokens)
