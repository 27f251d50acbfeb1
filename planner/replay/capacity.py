"""The fewest workers that serve a trace within its targets, and their best split."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from baton.planner.autoscale.sizing import (
    TargetOutOfReach,
    Traffic,
    WorkerCapacity,
    required_workers,
)
from baton.planner.replay.simulation import Scenario, replay
from baton.planner.replay.summary import Summary
from baton.runtime.traffic_trace import RecordedRequest


@dataclass(frozen=True, slots=True)
class ClusterSize:
    prefill: int
    decode: int
    summary: Summary

    @property
    def workers(self) -> int:
        return self.prefill + self.decode


@dataclass(frozen=True, slots=True)
class CapacityPlan:
    fewest: ClusterSize | None  # None: no size up to the limit is enough.
    tried: Sequence[ClusterSize]  # The best split of each total, smallest first.


def plan_capacity(
    trace: Sequence[RecordedRequest],
    scenario: Scenario,
    attainment: float,
    max_workers: int,
    on_replay: Callable[[int, int], object] = lambda *_: None,
) -> CapacityPlan:
    """It takes for granted that more workers do no worse, and that a size has one best split."""
    search = _Search(trace, scenario, on_replay)
    least = search.least_prefill + scenario.rules.min_decode
    too_few, enough = least - 1, max_workers + 1
    total = min(max(search.guess, least), max_workers)
    while enough - too_few > 1:
        if search.best(total).summary.attainment >= attainment:
            enough = total
        else:
            too_few = total
        # Far too few workers make long queues, which are slow to replay.
        total = min(math.ceil(1.5 * total), max_workers) if enough > max_workers else enough
        total = total if enough > max_workers else max((too_few + enough) // 2, int(0.7 * enough))
    if enough < max_workers:  # So that the picture shows what more would bring.
        search.best(min(max_workers, max(enough + 1, round(1.25 * enough))))
    return CapacityPlan(
        search.sizes.get(enough), [size for _, size in sorted(search.sizes.items())]
    )


@dataclass(slots=True)
class _Search:
    trace: Sequence[RecordedRequest]
    scenario: Scenario
    on_replay: Callable[[int, int], object]
    sizes: dict[int, ClusterSize] = field(default_factory=dict)
    guess: int = 1
    prefill_share: float = 0.5

    def __post_init__(self) -> None:
        scenario, timing = self.scenario, self.scenario.timing
        machine = WorkerCapacity(timing, timing, scenario.max_num_seqs, scenario.kv_cache_tokens)
        try:
            needs = required_workers(
                self._traffic(), machine, scenario.rules.goals, num_prefill=1, num_decode=1
            )
        except (
            TargetOutOfReach
        ):  # By the means, and with nothing cached. Only a replay can be sure.
            return
        if total := needs.prefill + needs.decode:
            self.guess, self.prefill_share = math.ceil(total), needs.prefill / total

    @property
    def least_prefill(self) -> int:
        """Only where every prompt must be disaggregated is there a need for any."""
        is_needed = self.scenario.router.disaggregation == "always"
        return self.scenario.rules.min_prefill if is_needed else 0

    def best(self, total: int) -> ClusterSize:
        """Climbs from the last best share of prefill workers. None at all is tried too."""
        scenario, tried = self.scenario, dict[int, ClusterSize]()
        most = 0 if scenario.router.disaggregation == "never" else total - scenario.rules.min_decode
        allowed = range(self.least_prefill, most + 1)

        def score(prefill: int) -> tuple[float, float]:
            if prefill not in tried:
                self.on_replay(prefill, total - prefill)
                sized = replace(scenario, num_prefill=prefill, num_decode=total - prefill)
                tried[prefill] = ClusterSize(prefill, total - prefill, replay(self.trace, sized))
            return tried[prefill].summary.attainment, -tried[prefill].summary.ttft_ms.mean

        here = min(max(round(self.prefill_share * total), allowed[0]), most)
        stride = 0 if scenario.autoscales else max(1, total // 8)
        while stride and score(here)[0] < 1:
            near = [each for each in (here, here - stride, here + stride) if each in allowed]
            best = max(near, key=score)
            here, stride = best, stride // 2 if best == here else stride
        self.prefill_share = here / total
        if score(here)[0] < 1 and 0 in allowed and not scenario.autoscales:
            here = max(here, 0, key=score)
        self.sizes[total] = tried[here]
        return tried[here]

    def _traffic(self) -> Traffic:
        trace = self.trace
        span_ms = max(1000, (trace[-1].timestamp - trace[0].timestamp) / self.scenario.speedup)
        generated = max(1, sum(each.output_length for each in trace))
        context = sum(r.output_length * (r.input_length + r.output_length / 2) for r in trace)
        return Traffic(
            prompts_per_ms=len(trace) / span_ms,
            prompt_tokens=sum(each.input_length for each in trace) / len(trace),
            prompt_attended=sum(each.input_length**2 for each in trace) / 2 / len(trace),
            prompt_tail=fmean((each.input_length - 1) % each.block_size + 1 for each in trace),
            replies=0,  # Their number follows from the size.
            reply_context=context / generated,
            tokens_per_ms=generated / span_ms,
            queued=0,
            queue_growth_per_ms=0,
        )
