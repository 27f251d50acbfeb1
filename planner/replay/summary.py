"""The results of a replay. The fields of `Summary` are the keys of `baton replay --json`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.planner.autoscale.sizing import target_ms
from baton.router.plan import Candidate
from baton.runtime.settings.autoscale import SizingSection
from baton.runtime.timing import Timing


@dataclass(frozen=True, slots=True)
class RequestOutcome:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    plan: Candidate
    arrived_ms: float
    first_token_ms: float
    finished_ms: float

    @property
    def ttft_ms(self) -> float:
        return self.first_token_ms - self.arrived_ms

    @property
    def itl_ms(self) -> float:
        return (self.finished_ms - self.first_token_ms) / max(1, self.output_tokens - 1)


@dataclass(frozen=True, slots=True)
class Distribution:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class Summary:
    requests: int
    hit_rate: float  # The share of prompt tokens that no worker computed for their request.
    goodput: float  # Requests a second within both targets, from first arrival to last token.
    attainment: float  # The share of requests within both targets.
    prefill_busy: float  # The utilization of prefill workers, until the last prompt is computed.
    disaggregated: float  # The share of requests that were routed to a prefill worker.
    ttft_ms: Distribution
    mean_itl_ms: Distribution  # Over each request's mean inter-token latency.
    role_switches: int = 0  # How often the autoscaler changed a worker's role.


def summarize(
    outcomes: Sequence[RequestOutcome], prefill_busy: float, timing: Timing, targets: SizingSection
) -> Summary:
    num_good = sum(_is_good(outcome, timing, targets) for outcome in outcomes)
    return Summary(
        requests=len(outcomes),
        hit_rate=sum(o.cached_tokens for o in outcomes) / sum(o.prompt_tokens for o in outcomes),
        goodput=1000 * num_good / max(outcome.finished_ms for outcome in outcomes),
        attainment=num_good / len(outcomes),
        prefill_busy=prefill_busy,
        disaggregated=sum(outcome.plan.prefill is not None for outcome in outcomes) / len(outcomes),
        ttft_ms=distribution([outcome.ttft_ms for outcome in outcomes]),
        mean_itl_ms=distribution([o.itl_ms for o in outcomes if o.output_tokens > 1]),
    )


def _is_good(outcome: RequestOutcome, timing: Timing, targets: SizingSection) -> bool:
    """A default target is a multiple of the latency on an idle worker with an empty cache."""
    context = outcome.prompt_tokens + outcome.output_tokens // 2
    idle_ttft_ms = timing.prefill_ms(0, outcome.prompt_tokens)
    idle_itl_ms = timing.step_ms(1, context, context)
    meets_ttft = outcome.ttft_ms <= target_ms(targets.ttft_ms, idle_ttft_ms)
    return meets_ttft and outcome.itl_ms <= target_ms(targets.itl_ms, idle_itl_ms)


def distribution(values: Sequence[float]) -> Distribution:
    values = sorted(values) or [0.0]
    percentiles = np.percentile(values, [50, 90, 99, 100]).tolist()
    return Distribution(sum(values) / len(values), *percentiles)
