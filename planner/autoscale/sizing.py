"""How many workers some traffic takes, in fractions of one. Arithmetic only."""

import math
from dataclasses import dataclass

from baton.runtime.timing import Timing

TARGET_SLACK = 5  # A latency with no target of its own may be this many times its idle figure.

_LATE_SHARE = 0.1  # Of prompts, those that may miss their target for queueing.
_BACKLOG_MS = 60_000  # A queue should be gone within this.
_FULL = 0.85
_MOST_UNSEEN = 2  # What is guessed of work that has yet to begin at most doubles a need.


@dataclass(frozen=True, slots=True)
class LatencyTargets:
    ttft_ms: float | None = None
    itl_ms: float | None = None

    def for_first_token(self, idle_ms: float) -> float:
        return self.ttft_ms or TARGET_SLACK * idle_ms

    def for_gap(self, idle_ms: float) -> float:
        return self.itl_ms or TARGET_SLACK * idle_ms


@dataclass(frozen=True, slots=True)
class Traffic:
    """One model's, over a while."""

    prompts_per_ms: float
    prompt_tokens: float  # Of a mean prompt, and only those that need computing.
    prompt_attended: float
    prompt_tail: float  # Of those tokens, the ones that its decode worker computes.
    replies: float  # In progress.
    reply_context: float  # Of a mean reply.
    tokens_per_ms: float  # That replies are growing by.
    queued: float  # Requests without a first token.
    queue_growth_per_ms: float


@dataclass(frozen=True, slots=True)
class WorkerCapacity:
    """A typical worker."""

    prefill: Timing
    decode: Timing
    max_num_seqs: int
    kv_cache_tokens: int


@dataclass(frozen=True, slots=True)
class RequiredWorkers:
    prefill: float
    decode: float


class TargetOutOfReach(Exception):
    """An idle worker would miss a target, so no number of them would meet it."""


def required_workers(
    traffic: Traffic,
    machine: WorkerCapacity,
    goals: LatencyTargets,
    num_prefill: int,
    num_decode: int,
) -> RequiredWorkers:
    seats, rate = _seats(traffic, machine, goals), traffic.prompts_per_ms
    step_ms = machine.decode.base_ms + seats * _reply_ms(traffic, machine)
    # With seats to spare, replies end sooner and are fewer, so their number says too little.
    decode = max(traffic.tokens_per_ms * step_ms, traffic.replies) / seats
    if not rate:  # Prompts from before the window may still be keeping workers busy.
        return RequiredWorkers(min(num_prefill, traffic.queued), decode)
    alone_ms, shared_ms, slack_ms = _prompt_ms(traffic, machine, goals)
    # A full decode pool holds requests back, and their replies are missing from what it reports.
    begun = max(rate - max(0, traffic.queue_growth_per_ms), rate / _MOST_UNSEEN)
    is_prefill_full = num_prefill and begun * shared_ms >= _FULL * num_prefill
    if traffic.replies >= _FULL * seats * num_decode and not is_prefill_full:
        decode *= rate / begun
    if num_prefill:
        decode += rate * _tail_ms(traffic, machine, goals)
        # A decode worker's link takes one prompt's KV at a time.
        decode = max(decode, rate * machine.decode.transfer_ms(round(traffic.prompt_tokens)))
    # In heavy traffic, P(wait > t) is about exp(-2 t (workers - busy) / service time).
    busy = rate * shared_ms
    spare = min(busy, -math.log(_LATE_SHARE) * shared_ms / (2 * slack_ms))
    # What is queued needs both pools, so it changes the total and not the split.
    backlog = min(1 + max(0, traffic.queued / rate - alone_ms) / _BACKLOG_MS, _MOST_UNSEEN)
    return RequiredWorkers((busy + spare) * backlog, decode * backlog)


def _reply_ms(traffic: Traffic, machine: WorkerCapacity) -> float:
    return machine.decode.streams_ms(1, round(traffic.reply_context))


def _tail_ms(traffic: Traffic, machine: WorkerCapacity, goals: LatencyTargets) -> float:
    """A tail's part of a decode worker, which has only what each step's base leaves of the gap."""
    timing, context = machine.decode, 2 * traffic.prompt_attended / traffic.prompt_tokens
    work_ms = traffic.prompt_tail * (timing.token_ms + timing.attention_ms * context)
    gap_ms = goals.for_gap(timing.base_ms + _reply_ms(traffic, machine))
    return work_ms * gap_ms / (gap_ms - timing.base_ms) if gap_ms > timing.base_ms else work_ms


def _seats(traffic: Traffic, machine: WorkerCapacity, goals: LatencyTargets) -> float:
    """The replies that one worker can write at once within the target."""
    base_ms, reply_ms = machine.decode.base_ms, _reply_ms(traffic, machine)
    allowed_ms = goals.for_gap(base_ms + reply_ms)
    if traffic.replies and allowed_ms < base_ms + reply_ms:
        alone = f"a reply alone has gaps of {base_ms + reply_ms:,.1f} ms"
        raise TargetOutOfReach(f"no size can meet --itl-ms {allowed_ms:g}: {alone}")
    by_time = (allowed_ms - base_ms) / reply_ms if reply_ms else math.inf
    by_room = machine.kv_cache_tokens / max(1, traffic.reply_context)
    return max(1, min(by_time, by_room, machine.max_num_seqs))


def _prompt_ms(
    traffic: Traffic, machine: WorkerCapacity, goals: LatencyTargets
) -> tuple[float, float, float]:
    """A mean prompt's time alone, its part of a busy worker's time, and how long it may wait."""
    timing, tokens, attended = machine.prefill, traffic.prompt_tokens, traffic.prompt_attended
    work_ms = timing.token_ms * tokens + timing.attention_ms * attended
    step_ms = timing.base_ms + timing.context_ms * attended / tokens
    steps_ms = step_ms * math.ceil(tokens / timing.step_tokens)
    alone_ms = work_ms + steps_ms
    if (slack_ms := goals.for_first_token(alone_ms) - alone_ms) <= 0:
        alone = f"a mean prompt alone takes {alone_ms:,.0f} ms"
        raise TargetOutOfReach(f"no size can meet --ttft-ms {goals.ttft_ms:g}: {alone}")
    # Short prompts share steps, as far as their slack lets them wait for each other.
    sharing = max(1, min(timing.step_tokens / tokens, slack_ms / 2 / max(work_ms, 1e-9)))
    return alone_ms, work_ms + steps_ms / sharing, slack_ms
