"""Computes the statistics of a run. The fields of `Report` are the keys of `--json`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from baton.planner.bench.client import RequestResult
from baton.planner.bench.goodput import GoodputTargets
from baton.planner.bench.load import Measurement
from baton.planner.replay.summary import Distribution, distribution

_NOTABLE_LAG_S = 0.05


@dataclass(frozen=True, slots=True)
class Failure:
    cause: str  # The first error message of this group.
    count: int


@dataclass(frozen=True, slots=True)
class Report:
    """Rates, lengths and latencies cover only successful requests, and are None without data.

    `requests` is the sum of `succeeded`, `failed` and `unfinished`. `goodput` is the number of
    requests a second that met both targets.
    """

    requests: int
    succeeded: int
    failed: int
    unfinished: int
    good: int
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    prompt_tokens_per_s: float | None
    goodput: float
    hit_rate: float | None
    prompt_tokens: Distribution | None
    output_tokens: Distribution | None
    ttft_ms: Distribution | None
    itl_ms: Distribution | None  # Over every gap of every reply.
    mean_itl_ms: Distribution | None  # Over each reply's mean gap, which the target applies to.
    latency_ms: Distribution | None
    targets: GoodputTargets
    failures: Sequence[Failure]
    notes: Sequence[str]  # Caveats, such as short replies or missing usage.


def report(measured: Measurement, targets: GoodputTargets, notes: Sequence[str] = ()) -> Report:
    successes, duration_s = measured.successes, measured.duration_s
    num_good = sum(map(targets.are_met_by, successes))
    prompts = [reply.prompt_tokens for reply in successes if reply.prompt_tokens]
    cached = [reply.cached_tokens for reply in successes if reply.cached_tokens is not None]
    return Report(
        requests=len(measured.replies) + measured.num_unfinished,
        succeeded=len(successes),
        failed=len(measured.failures),
        unfinished=measured.num_unfinished,
        good=num_good,
        duration_s=duration_s,
        requests_per_s=len(successes) / duration_s,
        output_tokens_per_s=measured.output_tokens_per_s,
        prompt_tokens_per_s=sum(prompts) / duration_s if prompts else None,
        goodput=num_good / duration_s,
        hit_rate=sum(cached) / sum(prompts) if cached and prompts else None,
        prompt_tokens=_distribution(prompts),
        output_tokens=_distribution([reply.output_tokens for reply in successes]),
        ttft_ms=_distribution([1000 * reply.first_token_s for reply in successes]),
        itl_ms=_distribution([1000 * gap_s for reply in successes for gap_s in reply.gaps_s]),
        mean_itl_ms=_distribution([1000 * reply.mean_gap_s for reply in successes if reply.gaps_s]),
        latency_ms=_distribution([1000 * reply.elapsed_s for reply in successes]),
        targets=targets,
        failures=_by_cause(measured.failures),
        notes=[*notes, *_caveats(measured)],
    )


def _distribution(values: Sequence[float]) -> Distribution | None:
    return distribution(values) if values else None


def _by_cause(failures: list[RequestResult]) -> list[Failure]:
    """Group errors whose messages differ only in numbers, ids or the detail after a colon."""
    groups: dict[tuple[str, str], list[str]] = {}
    for error in (reply.error or "" for reply in failures):
        status, _, message = error.partition(":")
        pattern = re.sub(r"\S*\d\S*", "#", message.partition(": ")[0])
        groups.setdefault((status, pattern), []).append(error)
    grouped = (Failure(errors[0], len(errors)) for errors in groups.values())
    return sorted(grouped, key=lambda failure: -failure.count)


def _caveats(measured: Measurement) -> list[str]:
    successes, notes = measured.successes, []
    if measured.num_unfinished:
        notes.append("Stopped early: the rates leave out the tokens of unfinished requests.")
    if any(reply.prompt_tokens is None for reply in successes):
        notes.append("The server reported no usage, so each event counts as one token.")
    if num_short := sum(reply.output_tokens < reply.max_tokens for reply in successes):
        notes.append(f"{num_short} of {len(successes)} replies were shorter than asked for.")
    num_events = sum(len(reply.token_times_s) for reply in successes)
    tokens_per_event = sum(reply.output_tokens for reply in successes) / max(1, num_events)
    if tokens_per_event > 1.1:
        notes.append(f"Events averaged {tokens_per_event:.1f} tokens, and ITL is between events.")
    if measured.max_lag_s > _NOTABLE_LAG_S:
        notes.append(f"This client sent requests up to {1000 * measured.max_lag_s:.0f} ms late.")
    return notes
