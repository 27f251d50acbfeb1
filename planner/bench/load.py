"""Runs a workload against an OpenAI-compatible server, in a closed or an open loop."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from baton.planner.bench.client import BenchClient, BenchRequest, BenchServer, RequestResult
from baton.runtime.errors import Unavailable
from baton.runtime.host.network import raise_open_file_limit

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
    """Run the workload, or as much as ends before `stop`. `uvloop.run` has the least overhead."""
    replies, max_lag_s = list[RequestResult](), 0.0
    slots = asyncio.Semaphore(workload.concurrency)
    is_open_loop = workload.concurrency >= len(workload.conversations)

    async def run_conversation(turns: Conversation, due_s: float) -> None:
        nonlocal max_lag_s
        if is_open_loop and due_s:
            max_lag_s = max(max_lag_s, client.now_s() - due_s)
        async for reply in client.send_turns(turns):
            replies.append(reply)
            on_reply(reply)
        slots.release()

    async def send_all() -> None:
        async with asyncio.TaskGroup() as group:
            for turns, due_s in zip(workload.conversations, workload.arrival_times_s, strict=True):
                while (wait_s := due_s - client.now_s()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(max(wait_s, 0.001))  # uvloop rounds less than that to 0.
                await slots.acquire()
                group.create_task(run_conversation(turns, due_s))

    raise_open_file_limit(workload.concurrency + 256)
    async with server.client() as http, asyncio.TaskGroup() as group:
        client, stop = BenchClient(server, http), stop or asyncio.Event()
        tasks = [group.create_task(send_all()), group.create_task(stop.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        duration_s = client.now_s()
        for task in tasks:
            task.cancel()
    replies.sort(key=lambda reply: reply.sent_s)
    return Measurement(replies, duration_s, workload.num_requests - len(replies), max_lag_s)
