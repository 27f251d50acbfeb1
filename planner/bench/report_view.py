"""Renders the report of `baton bench` as text and as a plot."""

import math
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich import box
from rich.table import Table

from baton.planner.autoscale.sizing import TARGET_SLACK
from baton.planner.bench.load import Measurement
from baton.planner.bench.report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CAUSES_SHOWN = 10
_GOOD, _SLOW, _FAILED = "tab:blue", "tab:orange", "tab:red"


def lines(report: Report) -> Iterator[str]:
    unfinished = f", {report.unfinished} unfinished" * bool(report.unfinished)
    yield (
        f"Requests    {report.succeeded} succeeded, {report.failed} failed{unfinished}, "
        f"in {report.duration_s:.2f} s"
    )
    rates = [f"{report.output_tokens_per_s:,.1f} output tokens/s"]
    if report.prompt_tokens_per_s:
        rates.append(f"{report.prompt_tokens_per_s:,.0f} prompt tokens/s")
    yield f"Throughput  {', '.join(rates)}, {report.requests_per_s:,.2f} requests/s"
    ended = report.succeeded + report.failed
    yield f"Goodput     {report.goodput:,.2f} requests/s: {report.good} of {ended} met both targets"
    targets = report.targets
    ttft = _describe_target(report, targets.ttft_ms, targets.ttft_ms_at)
    itl = _describe_target(report, targets.itl_ms, targets.itl_ms_at)
    yield f"Targets     TTFT {ttft}, mean ITL {itl}"
    if report.hit_rate is not None:
        yield f"Cached      {report.hit_rate:.1%} of prompt tokens"


def _describe_target(
    report: Report, given_ms: float | None, target_ms_at: Callable[[int], float]
) -> str:
    if given_ms is not None:
        return f"{given_ms:g} ms"
    values = [target_ms_at(idle.prompt_tokens) for idle in report.targets.idle]
    if not values or math.isinf(min(values)):
        return "none"
    ends = dict.fromkeys(f"{value:,.1f}" for value in (min(values), max(values)))
    return f"{' to '.join(ends)} ms ({TARGET_SLACK}x idle)"


def table(report: Report) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    result.add_column("")
    for title in "mean", "p50", "p90", "p99", "max":
        result.add_column(title, justify="right", no_wrap=True)
    for title, values, number_format in [
        ("TTFT, ms", report.ttft_ms, ",.1f"),
        ("ITL, ms", report.itl_ms, ",.1f"),
        ("Mean ITL of a reply, ms", report.mean_itl_ms, ",.1f"),
        ("Whole request, ms", report.latency_ms, ",.1f"),
        ("Prompt tokens", report.prompt_tokens, ",.0f"),
        ("Output tokens", report.output_tokens, ",.0f"),
    ]:
        if values:
            result.add_row(title, *(format(value, number_format) for value in astuple(values)))
    return result


def footnotes(report: Report) -> Iterator[str]:
    for failure in report.failures[:_MAX_CAUSES_SHOWN]:
        yield f"{failure.count} failed: {failure.cause}"
    if rest := sum(failure.count for failure in report.failures[_MAX_CAUSES_SHOWN:]):
        yield f"{rest} failed for other causes, which --json lists"
    yield from report.notes


def plot(measured: Measurement, report: Report, title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # It takes most of a second to import.

    figure = Figure((14, 4.6), layout="constrained")
    headline = (
        f"{report.output_tokens_per_s:,.1f} output tokens/s, goodput {report.goodput:,.2f} "
        f"requests/s, {report.failed} of {report.requests} failed"
    )
    figure.suptitle(f"{title}\n{headline}", parse_math=False, wrap=True)
    panels = figure.subplots(1, 3)
    _plot_ttft(panels[0], measured, report)
    _plot_itl(panels[1], measured)
    _plot_throughput(panels[2], measured)
    for panel in panels:
        panel.set_ylim(bottom=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def _plot_ttft(panel: "Axes", measured: Measurement, report: Report) -> None:
    for label, color, is_good in ("met both targets", _GOOD, True), ("missed one", _SLOW, False):
        replies = [r for r in measured.successes if report.targets.are_met_by(r) == is_good]
        sent_s, ttft_ms = [r.sent_s for r in replies], [1000 * r.first_token_s for r in replies]
        panel.scatter(sent_s, ttft_ms, s=12, color=color, label=label)
    if sent_s := [reply.sent_s for reply in measured.failures]:
        zeros = [0] * len(sent_s)
        panel.scatter(sent_s, zeros, marker="x", color=_FAILED, label="failed", clip_on=False)
    panel.set(title="Time to first token", xlabel="sent at, s", ylabel="ms")
    panel.legend()


def _plot_itl(panel: "Axes", measured: Measurement) -> None:
    if gaps_s := [gap_s for reply in measured.successes for gap_s in reply.gaps_s]:
        shares = np.linspace(0, 100, 1001)
        panel.plot(shares, 1000 * np.percentile(gaps_s, shares), color=_GOOD)
    panel.set(title="Inter-token latency", xlabel="percentile", ylabel="ms")


def _plot_throughput(panel: "Axes", measured: Measurement) -> None:
    replies = measured.successes
    times_s = [reply.sent_s + time_s for reply in replies for time_s in reply.token_times_s]
    tokens = [r.output_tokens / len(r.token_times_s) for r in replies for _ in r.token_times_s]
    counts, edges = np.histogram(times_s, 40, (0, measured.duration_s), weights=tokens)
    panel.stairs(counts / np.diff(edges), edges, color=_GOOD, fill=True)
    panel.set(title="Throughput", xlabel="s", ylabel="output tokens/s")
