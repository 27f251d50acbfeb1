"""Runs a workload against an OpenAI-compatible server, in a closed or an open loop.

Requests are never retried. After a failed turn, the rest of its conversation counts as failed.
"""

import asyncio
import resource
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from baton.planner.bench.client import BenchClient, BenchRequest, BenchServer, RequestResult
from baton.runtime.errors import Unavailable

# With these, a benchmark script needs only this module.
__all__ = [
    "BenchRequest",
    "BenchServer",
    "Conversation",
    "Measurement",
    "RequestResult",
    "Workload",
    "closed_loop",
    "measure",
    "open_loop",
]

# Each turn waits for the previous one, and its prompt includes all earlier prompts and replies.
Conversation = Sequence[BenchRequest]


@dataclass(frozen=True, slots=True)
class Workload:
    conversations: Sequence[Conversation]
    concurrency: int  # The maximum number of conversations in flight.
    arrival_times_s: Sequence[float]  # Ascending. No conversation starts before its time.

    @property
    def num_requests(self) -> int:
        return sum(map(len, self.conversations))


def closed_loop(requests: Iterable[BenchRequest | Conversation], concurrency: int) -> Workload:
    """Keep `concurrency` conversations in flight: when one ends, the next starts."""
    conversations = _as_conversations(requests)
    return Workload(conversations, concurrency, [0.0] * len(conversations))


def open_loop(
    requests: Iterable[BenchRequest | Conversation], arrival_times_s: Iterable[float]
) -> Workload:
    """Start each conversation at its arrival time, however far behind the server is."""
    conversations = _as_conversations(requests)
    pairs = sorted(zip(arrival_times_s, conversations, strict=True), key=lambda pair: pair[0])
    return Workload([turns for _, turns in pairs], len(pairs), [time_s for time_s, _ in pairs])


def _as_conversations(requests: Iterable[BenchRequest | Conversation]) -> list[Conversation]:
    return [[request] if isinstance(request, BenchRequest) else request for request in requests]


@dataclass(frozen=True, slots=True)
class Measurement:
    replies: Sequence[RequestResult]  # In the order sent, including failures.
    duration_s: float
    started_s: float = 0.0  # From `time.perf_counter`.
    num_unfinished: int = 0  # In flight or not yet sent when the run was stopped.
    max_lag_s: float = 0.0  # In an open loop, the longest that this client was late in sending.

    @property
    def successes(self) -> list[RequestResult]:
        return [reply for reply in self.replies if reply.error is None]

    @property
    def failures(self) -> list[RequestResult]:
        return [reply for reply in self.replies if reply.error is not None]

    @property
    def output_tokens_per_s(self) -> float:
        return sum(reply.output_tokens for reply in self.successes) / self.duration_s

    @property
    def median_first_token_s(self) -> float:
        return statistics.median(reply.first_token_s for reply in self.successes)

    def checked(self) -> Self:
        """Raise `Unavailable` unless every reply has its full length, as comparisons need."""
        for reply in self.replies:
            if reply.error:
                raise Unavailable(reply.error)
            if reply.output_tokens != reply.max_tokens:
                raise Unavailable(f"a reply has {reply.output_tokens} of {reply.max_tokens} tokens")
        return self


async def measure(
    server: BenchServer,
    workload: Workload,
    on_reply: Callable[[RequestResult], None] = lambda reply: None,
    stop: asyncio.Event | None = None,
) -> Measurement:
    """Run the workload with greedy, full-length replies. Use `uvloop.run` for the least overhead.

    A request that fails gives a result with an `error`. Setting `stop` abandons the remaining ones.
    """
    _raise_open_file_limit(workload.concurrency + 256)
    async with server.client() as http, asyncio.TaskGroup() as group:
        run = _Run(BenchClient(server, http), on_reply)
        tasks = [
            group.create_task(run.send_all(workload)),
            group.create_task((stop or asyncio.Event()).wait()),
        ]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        duration_s = run.client.now_s()
        for task in tasks:
            task.cancel()
    return Measurement(
        replies=sorted(run.replies, key=lambda reply: reply.sent_s),
        duration_s=duration_s,
        started_s=run.client.started_s,
        num_unfinished=workload.num_requests - len(run.replies),
        max_lag_s=run.max_lag_s,
    )


class _Run:
    def __init__(self, client: BenchClient, on_reply: Callable[[RequestResult], None]) -> None:
        self.client, self._on_reply = client, on_reply
        self.replies: list[RequestResult] = []
        self.max_lag_s = 0.0

    async def send_all(self, workload: Workload) -> None:
        slots = asyncio.Semaphore(workload.concurrency)
        is_open_loop = workload.concurrency >= len(workload.conversations)
        async with asyncio.TaskGroup() as group:
            for turns, due_s in zip(workload.conversations, workload.arrival_times_s, strict=True):
                while (wait_s := due_s - self.client.now_s()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(max(wait_s, 0.001))  # uvloop rounds less than that to 0.
                await slots.acquire()
                task = group.create_task(
                    self._run_conversation(turns, due_s if is_open_loop else None)
                )
                task.add_done_callback(lambda _: slots.release())

    async def _run_conversation(self, turns: Conversation, due_s: float | None) -> None:
        if due_s:
            self.max_lag_s = max(self.max_lag_s, self.client.now_s() - due_s)
        history, has_failed = list[str](), False
        for request in turns:
            if has_failed:
                reply = RequestResult(
                    self.client.now_s(), request.max_tokens, error="an earlier turn failed"
                )
            else:
                reply = await self.client.send(request, history)
            has_failed = reply.error is not None
            if len(turns) > 1:
                if not isinstance(request.prompt, str):
                    raise ValueError("a conversation of several turns needs text, not token ids")
                history += [request.prompt, reply.text]
            self.replies.append(reply)
            self._on_reply(reply)


def _raise_open_file_limit(count: int) -> None:
    """Raise the open-file limit. Beyond the hard limit, requests fail with a clear cause."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
