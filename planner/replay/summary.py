"""A replay's figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.planner.autoscale.sizing import LatencyTargets
from baton.router.plan import Candidate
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
        """The mean gap between its tokens."""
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
    hit_rate: float
    goodput: float
    attainment: float  # The share of requests that met both targets.
    prefill_busy: float
    disaggregated: float  # The share of requests.
    ttft_ms: Distribution
    mean_itl_ms: Distribution
    role_switches: int = 0


def summarize(
    outcomes: Sequence[RequestOutcome], prefill_busy: float, timing: Timing, goals: LatencyTargets
) -> Summary:
    num_good = sum(_is_good(outcome, timing, goals) for outcome in outcomes)
    return Summary(
        requests=len(outcomes),
        hit_rate=sum(o.cached_tokens for o in outcomes) / sum(o.prompt_tokens for o in outcomes),
        goodput=1000 * num_good / max(outcome.finished_ms for outcome in outcomes),
        attainment=num_good / len(outcomes),
        prefill_busy=prefill_busy,
        disaggregated=sum(outcome.plan.prefill is not None for outcome in outcomes) / len(outcomes),
        ttft_ms=distribution([outcome.ttft_ms for outcome in outcomes]),
        mean_itl_ms=distribution(
            [outcome.itl_ms for outcome in outcomes if outcome.output_tokens > 1]
        ),
    )


def _is_good(outcome: RequestOutcome, timing: Timing, goals: LatencyTargets) -> bool:
    context = outcome.prompt_tokens + outcome.output_tokens // 2
    idle_ttft_ms = timing.prefill_ms(0, outcome.prompt_tokens)
    idle_itl_ms = timing.step_ms(1, context, context)
    is_prompt = outcome.ttft_ms <= goals.for_first_token(idle_ttft_ms)
    return is_prompt and outcome.itl_ms <= goals.for_gap(idle_itl_ms)


def distribution(values: Sequence[float]) -> Distribution:
    values = sorted(values) or [0.0]
    return Distribution(
        sum(values) / len(values), *np.percentile(values, [50, 90, 99, 100]).tolist()
    )
