"""A measurement's figures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from baton.planner.bench.goodput import GoodputTargets
from baton.planner.bench.load import Measurement, RequestResult
from baton.planner.replay.summary import Distribution, distribution

_NOTABLE_LAG_S = 0.05


@dataclass(frozen=True, slots=True)
class Failure:
    cause: str  # The first of its kind.
    count: int


@dataclass(frozen=True, slots=True)
class Report:
    """Rates, lengths and latencies are those of the successes. None: nothing to go by."""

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
    notes: Sequence[str]  # What a reader must know to trust the figures.


def report(measured: Measurement, targets: GoodputTargets, notes: Sequence[str] = ()) -> Report:
    whole, duration_s = measured.successes, measured.duration_s
    num_good = sum(map(targets.are_met_by, whole))
    prompts = [reply.prompt_tokens for reply in whole if reply.prompt_tokens]
    cached = [reply.cached_tokens for reply in whole if reply.cached_tokens is not None]
    return Report(
        requests=len(measured.replies) + measured.num_unfinished,
        succeeded=len(whole),
        failed=len(measured.failures),
        unfinished=measured.num_unfinished,
        good=num_good,
        duration_s=duration_s,
        requests_per_s=len(whole) / duration_s,
        output_tokens_per_s=measured.output_tokens_per_s,
        prompt_tokens_per_s=sum(prompts) / duration_s if prompts else None,
        goodput=num_good / duration_s,
        hit_rate=sum(cached) / sum(prompts) if cached and prompts else None,
        prompt_tokens=_spread(prompts),
        output_tokens=_spread([reply.output_tokens for reply in whole]),
        ttft_ms=_spread([1000 * reply.first_token_s for reply in whole]),
        itl_ms=_spread([1000 * gap_s for reply in whole for gap_s in reply.gaps_s]),
        mean_itl_ms=_spread([1000 * reply.mean_gap_s for reply in whole if reply.gaps_s]),
        latency_ms=_spread([1000 * reply.elapsed_s for reply in whole]),
        targets=targets,
        failures=_by_cause(measured.failures),
        notes=[*notes, *_caveats(measured)],
    )


def _spread(values: Sequence[float]) -> Distribution | None:
    return distribution(values) if values else None


def _by_cause(failures: list[RequestResult]) -> list[Failure]:
    """Messages that differ only in numbers, ids or the detail after a colon are of one kind."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for error in (reply.error or "" for reply in failures):
        status, _, message = error.partition(":")
        gist = re.sub(r"\S*\d\S*", "#", message.partition(": ")[0])
        kinds.setdefault((status, gist), []).append(error)
    grouped = (Failure(errors[0], len(errors)) for errors in kinds.values())
    return sorted(grouped, key=lambda failure: -failure.count)


def _caveats(measured: Measurement) -> list[str]:
    whole, notes = measured.successes, []
    if measured.num_unfinished:
        notes.append("Stopped early: the rates leave out the tokens of unfinished requests.")
    if any(reply.prompt_tokens is None for reply in whole):
        notes.append("The server reported no usage, so each event counts as one token.")
    if num_short := sum(reply.output_tokens < reply.max_tokens for reply in whole):
        notes.append(f"{num_short} of {len(whole)} replies were shorter than asked for.")
    num_events = sum(len(reply.token_times_s) for reply in whole)
    if whole and (grouping := sum(r.output_tokens for r in whole) / max(1, num_events)) > 1.1:
        notes.append(f"An event held {grouping:.1f} tokens on average, and ITL is between events.")
    if measured.max_lag_s > _NOTABLE_LAG_S:
        notes.append(f"This client sent requests up to {1000 * measured.max_lag_s:.0f} ms late.")
    return notes
