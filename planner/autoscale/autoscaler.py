"""Sizing one model's pools. No I/O and no clock: it is shown workers, and gives decisions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Self

from baton.planner.autoscale.sizing import (
    LatencyTargets,
    RequiredWorkers,
    TargetOutOfReach,
    WorkerCapacity,
    required_workers,
)
from baton.planner.autoscale.traffic import TrafficMeter, WorkerSnapshot
from baton.runtime.cards import KvRole, WorkerId
from baton.runtime.settings.autoscale import SizingSection
from baton.runtime.timing import Timing

POLLS_PER_WINDOW = 10

_UTILIZATION = 0.9  # Of the workers that are asked for.
# Roles switch only to relieve a pool that is this loaded, and only by this much or more.
_LEAST_PRESSURE, _LEAST_GAIN = 0.7, 0.1
# An empty pool gets a worker at the first need, in workers, and loses it only under the second.
_FIRST_PREFILL_NEED, _LAST_PREFILL_NEED = 0.5, 0.25


@dataclass(frozen=True, slots=True)
class AutoscaleConfig:
    goals: LatencyTargets = field(default_factory=LatencyTargets)
    min_prefill: int = 1
    min_decode: int = 1
    window_ms: float = 10_000

    @classmethod
    def of(cls, settings: SizingSection) -> Self:
        goals, window_ms = (
            LatencyTargets(settings.ttft_ms, settings.itl_ms),
            1000 * settings.autoscale_window,
        )
        return cls(goals, settings.min_prefill, settings.min_decode, window_ms)


@dataclass(frozen=True, slots=True)
class Decision:
    reason: str
    switches: Mapping[WorkerId, KvRole] = field(default_factory=dict)
    wanted: Mapping[KvRole, int] | None = None  # None: it cannot say, so nothing should change.
    is_out_of_reach: bool = False


class Autoscaler:
    def __init__(self, rules: AutoscaleConfig) -> None:
        self._rules, self._meter = rules, TrafficMeter(rules.window_ms)
        self._switched_ms = -math.inf

    def decide(
        self, workers: Sequence[WorkerSnapshot], now_ms: float, disaggregates: bool = True
    ) -> Decision:
        """Call it `POLLS_PER_WINDOW` times in a window, and carry out its switches at once."""
        rules, traffic = self._rules, self._meter.observe(workers, now_ms)
        if not (staying := [each for each in workers if not each.is_leaving]):
            return Decision("there is no worker")
        num_able = sum(each.can_prefill for each in staying) if disaggregates else 0
        most = max(0, min(num_able, len(staying) - rules.min_decode))
        allowed, now = range(min(rules.min_prefill, most), most + 1), _count(staying, "prefill")
        wanted: dict[KvRole, int] | None
        best, wanted, is_out_of_reach = min(max(now, allowed[0]), most), None, False
        reason = "it has not yet watched for a whole window"
        if traffic:
            try:
                needs = required_workers(
                    traffic, _typical(staying), rules.goals, now, len(staying) - now
                )
            except TargetOutOfReach as error:
                reason, is_out_of_reach = str(error), True
            else:
                needs = needs if num_able else RequiredWorkers(0, needs.prefill + needs.decode)
                wanted = {
                    "prefill": _whole(needs.prefill, rules.min_prefill if num_able else 0),
                    "decode": _whole(needs.decode, rules.min_decode),
                }
                reason = (
                    f"{1000 * traffic.prompts_per_ms:.3g} prompts a second take "
                    f"{needs.prefill:.2f} prefill workers, and {traffic.replies:.0f} replies "
                    f"take {needs.decode:.2f} decode workers"
                )
                if now_ms - self._switched_ms >= rules.window_ms:
                    best = _balance(needs, len(staying), best, allowed)
        if now not in allowed:
            sizes = f"{rules.min_prefill} prefill and, first, {rules.min_decode} decode workers"
            cause = f"the least sizes are {sizes}" if num_able else "prefill workers have no use"
            reason = f"{cause}; {reason}"
        if best != now:
            self._switched_ms = now_ms
        return Decision(reason, _switches(staying, best - now), wanted, is_out_of_reach)


def _count(workers: Sequence[WorkerSnapshot], role: KvRole) -> int:
    return sum(each.role == role for each in workers)


def _whole(need: float, least: int) -> int:
    return max(least, math.ceil(need / _UTILIZATION))


def _typical(workers: Sequence[WorkerSnapshot]) -> WorkerCapacity:
    """A role's timing is from its own workers, since each has fitted the steps that it runs."""

    def timing(role: KvRole, num_tokens: int) -> Timing:
        timings = [each.timing for each in workers if each.role == role]
        timings = timings or [each.timing for each in workers]
        return sorted(timings, key=lambda each: each.prefill_ms(0, num_tokens))[len(timings) // 2]

    return WorkerCapacity(
        timing("prefill", 1024),
        timing("decode", 16),
        median_low(each.max_num_seqs for each in workers),
        median_low(each.kv_cache_tokens for each in workers),
    )


def _balance(needs: RequiredWorkers, total: int, now: int, allowed: range) -> int:
    """The number of prefill workers that leaves the busier pool least busy."""

    def pressure(num_prefill: int) -> float:
        if not num_prefill:
            return (needs.prefill + needs.decode) / total
        return max(needs.prefill / num_prefill, needs.decode / (total - num_prefill))

    # No pool at all always looks best, since this leaves out what prompts do to streams.
    is_needless = needs.prefill < (_LAST_PREFILL_NEED if now else _FIRST_PREFILL_NEED)
    split = [count for count in allowed if count or is_needless] or [0]
    best = min(split, key=lambda count: (pressure(count), abs(count - now)))
    if pressure(now) < _LEAST_PRESSURE:
        return now
    return best if now not in split or pressure(best) <= (1 - _LEAST_GAIN) * pressure(now) else now


def _switches(workers: Sequence[WorkerSnapshot], more_prefill: int) -> dict[WorkerId, KvRole]:
    """Those with least in hand go, since their replies must move."""
    role: KvRole = "prefill" if more_prefill > 0 else "decode"
    able = [each for each in workers if each.role != role and each.can_prefill]
    able.sort(
        key=lambda each: (each.load.reply_tokens, each.load.running + each.load.waiting, each.id)
    )
    return {each.id: role for each in able[: abs(more_prefill)]}
