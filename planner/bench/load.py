"""Load for any server with OpenAI's API, by concurrency or by times of arrival."""

import asyncio
import resource
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from baton.planner.bench.client import BenchRequest, BenchServer, Client, RequestResult
from baton.runtime.errors import Unavailable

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

# Each call waits for the one before, and carries all earlier prompts and replies.
Conversation = Sequence[BenchRequest]


@dataclass(frozen=True, slots=True)
class Workload:
    conversations: Sequence[Conversation]
    concurrency: int  # The most conversations under way at once.
    arrival_times_s: Sequence[float]  # Rising. A conversation begins no earlier than its time.

    @property
    def num_requests(self) -> int:
        return sum(map(len, self.conversations))


def closed_loop(calls: Iterable[BenchRequest | Conversation], concurrency: int) -> Workload:
    """As one ends, the next begins."""
    conversations = _as_conversations(calls)
    return Workload(conversations, concurrency, [0.0] * len(conversations))


def open_loop(
    calls: Iterable[BenchRequest | Conversation], arrival_times_s: Iterable[float]
) -> Workload:
    """Each begins at its time, however far behind the server is."""
    pairs = sorted(zip(arrival_times_s, _as_conversations(calls), strict=True), key=lambda p: p[0])
    return Workload([turns for _, turns in pairs], len(pairs), [time_s for time_s, _ in pairs])


def _as_conversations(calls: Iterable[BenchRequest | Conversation]) -> list[Conversation]:
    return [[call] if isinstance(call, BenchRequest) else call for call in calls]


@dataclass(frozen=True, slots=True)
class Measurement:
    replies: Sequence[RequestResult]  # Failures too, in the order of sending.
    duration_s: float
    started_s: float = 0.0  # By `time.perf_counter`.
    num_unfinished: int = 0  # Under way or not yet sent when the load was stopped.
    max_lag_s: float = 0.0  # How far an open loop's client fell behind its times of arrival.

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
        """For comparisons, which need equal work. Raises `Unavailable` unless all are whole."""
        for reply in self.replies:
            if reply.error:
                raise Unavailable(reply.error)
            if reply.output_tokens != reply.max_tokens:
                raise Unavailable(f"a reply has {reply.output_tokens} of {reply.max_tokens} tokens")
        return self


async def measure(
    target: BenchServer,
    workload: Workload,
    on_reply: Callable[[RequestResult], None] = lambda reply: None,
    stop: asyncio.Event | None = None,
) -> Measurement:
    """Stream greedy replies of full length, each on a new connection. `uvloop.run` is cheapest.

    A request that fails is a reply with an `error`. Setting `stop` abandons the rest.
    """
    _allow_descriptors(workload.concurrency + 256)
    run = _Run(Client(target), on_reply)
    async with asyncio.TaskGroup() as group:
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
    def __init__(self, client: Client, on_reply: Callable[[RequestResult], None]) -> None:
        self.client, self._on_reply = client, on_reply
        self.replies: list[RequestResult] = []
        self.max_lag_s = 0.0

    async def send_all(self, workload: Workload) -> None:
        places = asyncio.Semaphore(workload.concurrency)
        is_open = workload.concurrency >= len(workload.conversations)
        async with asyncio.TaskGroup() as group:
            for turns, due_s in zip(workload.conversations, workload.arrival_times_s, strict=True):
                while (wait_s := due_s - self.client.now_s()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(max(wait_s, 0.001))  # uvloop rounds less than that to 0.
                await places.acquire()
                task = group.create_task(self._converse(turns, due_s if is_open else None))
                task.add_done_callback(lambda _: places.release())

    async def _converse(self, turns: Conversation, due_s: float | None) -> None:
        if due_s:
            self.max_lag_s = max(self.max_lag_s, self.client.now_s() - due_s)
        history, has_failed = list[str](), False
        for call in turns:
            if has_failed:
                reply = RequestResult(
                    self.client.now_s(), call.max_tokens, error="an earlier turn failed"
                )
            else:
                reply = await self.client.send(call, history)
            has_failed = reply.error is not None
            if len(turns) > 1:
                if not isinstance(call.prompt, str):
                    raise ValueError("a conversation of several turns needs text, not token ids")
                history += [call.prompt, reply.text]
            self.replies.append(reply)
            self._on_reply(reply)


def _allow_descriptors(count: int) -> None:
    """Past the hard limit, requests fail and say why."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
