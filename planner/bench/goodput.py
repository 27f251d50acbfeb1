"""The latency targets that a request must meet to count toward goodput."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.planner.autoscale.sizing import TARGET_SLACK
from baton.planner.bench.client import BenchServer, Client, RequestResult
from baton.planner.bench.datasets import Dataset, PromptGenerator
from baton.runtime.errors import Unavailable

_NUM_PROBES = 3
_MAX_PROBE_TOKENS = 16


@dataclass(frozen=True, slots=True)
class IdleLatency:
    prompt_tokens: int
    ttft_ms: float
    itl_ms: float | None  # None: each reply came as one event.


@dataclass(frozen=True, slots=True)
class GoodputTargets:
    """A target that is None is a multiple of the idle figure at the request's prompt length."""

    ttft_ms: float | None = None
    itl_ms: float | None = None
    idle: Sequence[IdleLatency] = ()  # By rising length.

    def are_met_by(self, reply: RequestResult) -> bool:
        return (
            reply.error is None
            and 1000 * reply.first_token_s <= self.ttft_ms_at(reply.prompt_tokens)
            and 1000 * reply.mean_gap_s <= self.itl_ms_at(reply.prompt_tokens)
        )

    def ttft_ms_at(self, prompt_tokens: int | None) -> float:
        if self.ttft_ms is not None:
            return self.ttft_ms
        points = [(figures.prompt_tokens, figures.ttft_ms) for figures in self.idle]
        # The longest probe may have been refused, and then the last point is not the longest.
        beyond = max(1.0, (prompt_tokens or 0) / points[-1][0]) if points else 1.0
        return beyond * _allowed_ms(points, prompt_tokens)

    def itl_ms_at(self, prompt_tokens: int | None) -> float:
        if self.itl_ms is not None:
            return self.itl_ms
        points = [(idle.prompt_tokens, idle.itl_ms) for idle in self.idle if idle.itl_ms]
        return _allowed_ms(points, prompt_tokens)


def _allowed_ms(points: list[tuple[int, float]], prompt_tokens: int | None) -> float:
    if not points:
        return float("inf")
    lengths, idle_ms = zip(*points, strict=True)
    length = prompt_tokens or statistics.median(lengths)
    return TARGET_SLACK * float(np.interp(length, lengths, idle_ms))


async def measure_idle(
    target: BenchServer, writer: PromptGenerator, script: Dataset
) -> list[IdleLatency]:
    """One request at a time, with uncached prompts of the shortest, median and longest lengths."""
    lengths = script.prompt_lengths
    longest_reply = max(call.max_tokens for turns in script.conversations for call in turns)
    max_tokens = min(longest_reply, _MAX_PROBE_TOKENS)
    client, figures, error = Client(target), list[IdleLatency](), None
    for length in sorted({min(lengths), statistics.median_low(lengths), max(lengths)}):
        calls = (writer.call(("idle", length, n), length, max_tokens) for n in range(_NUM_PROBES))
        replies = [await client.send(call) for call in calls]
        error = error or replies[0].error
        if whole := [reply for reply in replies if reply.error is None]:
            figures.append(_medians(whole, length))
    if not figures:
        raise Unavailable(f"the idle server failed prompts of {min(lengths)} tokens ({error})")
    return sorted(figures, key=lambda idle: idle.prompt_tokens)


def _medians(replies: list[RequestResult], length: int) -> IdleLatency:
    return IdleLatency(
        prompt_tokens=statistics.median_low(reply.prompt_tokens or length for reply in replies),
        ttft_ms=1000 * statistics.median(reply.first_token_s for reply in replies),
        itl_ms=1000 * statistics.median(reply.mean_gap_s for reply in replies) or None,
    )
