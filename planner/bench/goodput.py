"""The latency targets that a request must meet to count toward goodput.

A request is good if its TTFT and its mean ITL are both within their targets. A target that the user
does not give is five times the idle server's latency at the request's prompt length.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.planner.autoscale.sizing import TARGET_SLACK
from baton.planner.bench.client import BenchServer, RequestResult
from baton.planner.bench.datasets import Dataset, PromptGenerator
from baton.planner.bench.load import closed_loop, measure
from baton.runtime.errors import Unavailable

_MAX_PROBE_TOKENS = 16


@dataclass(frozen=True, slots=True)
class IdleLatency:
    prompt_tokens: int
    ttft_ms: float
    itl_ms: float | None  # None if each reply came in a single event.


@dataclass(frozen=True, slots=True)
class GoodputTargets:
    """A target that is None is derived from `idle`, by interpolating over prompt lengths."""

    ttft_ms: float | None = None
    itl_ms: float | None = None
    idle: Sequence[IdleLatency] = ()  # In ascending order of prompt length.

    def are_met_by(self, reply: RequestResult) -> bool:
        return (
            reply.error is None
            and 1000 * reply.first_token_s <= self.ttft_ms_at(reply.prompt_tokens)
            and 1000 * reply.mean_gap_s <= self.itl_ms_at(reply.prompt_tokens)
        )

    def ttft_ms_at(self, prompt_tokens: int | None) -> float:
        if self.ttft_ms is not None:
            return self.ttft_ms
        points = [(idle.prompt_tokens, idle.ttft_ms) for idle in self.idle]
        # If the longest probe was refused, extrapolate linearly from the longest that succeeded.
        extrapolation = max(1.0, (prompt_tokens or 0) / points[-1][0]) if points else 1.0
        return extrapolation * _allowed_ms(points, prompt_tokens)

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
    server: BenchServer, prompts: PromptGenerator, dataset: Dataset
) -> list[IdleLatency]:
    """Send three uncached prompts, one at a time, at the shortest, median and longest lengths."""
    lengths = dataset.prompt_lengths
    longest_reply = max(request.max_tokens for turns in dataset.conversations for request in turns)
    max_tokens = min(longest_reply, _MAX_PROBE_TOKENS)
    latencies, error = list[IdleLatency](), None
    for length in sorted({min(lengths), statistics.median_low(lengths), max(lengths)}):
        probes = [prompts.request(("idle", length, n), length, max_tokens) for n in range(3)]
        measured = await measure(server, closed_loop(probes, 1))
        error = error or measured.replies[0].error
        if measured.successes:
            latencies.append(_medians(measured.successes, length))
    if not latencies:
        raise Unavailable(f"the idle server failed prompts of {min(lengths)} tokens ({error})")
    return sorted(latencies, key=lambda idle: idle.prompt_tokens)


def _medians(replies: list[RequestResult], length: int) -> IdleLatency:
    return IdleLatency(
        prompt_tokens=statistics.median_low(reply.prompt_tokens or length for reply in replies),
        ttft_ms=1000 * statistics.median(reply.first_token_s for reply in replies),
        itl_ms=1000 * statistics.median(reply.mean_gap_s for reply in replies) or None,
    )
