"""`baton replay`."""

import argparse
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import get_args

from rich.console import Console
from rich.progress import track

from baton.cli.arguments import PLOT_SUFFIXES, check_plot, number
from baton.cli.flags import parse_command
from baton.planner.autoscale.autoscaler import AutoscaleConfig
from baton.planner.replay import charts
from baton.planner.replay.capacity import plan_capacity
from baton.planner.replay.profile import read_profile
from baton.planner.replay.simulation import Scenario, replay
from baton.planner.replay.summary import Summary
from baton.planner.replay.sweep import (
    OBJECTIVES,
    SweepRun,
    as_config,
    expand_sweep,
    keep_defaults_on_ties,
    label_of,
)
from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import ReplaySettings
from baton.runtime.settings.router import RouterMode, RouterSettings
from baton.runtime.telemetry.logs import printable
from baton.runtime.timing import H100_8B
from baton.runtime.traffic_trace import RecordedRequest, read_traffic_trace

Trace = list[RecordedRequest]

_POOL_SIZE = 4


def run_replay(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    _add_arguments(parser)
    settings, args = parse_command(parser, arguments, ReplaySettings)
    expand_sweep(
        RouterSettings.take_from(settings.router), _axes(args)
    )  # What is wrong there is refused before the trace is read.
    _check_outputs(args)
    profile = read_profile(args.profile) if args.profile else H100_8B
    trace = read_traffic_trace(args.trace, args.limit)
    step_tokens = args.max_num_batched_tokens or profile.timing.step_tokens
    scenario = Scenario(
        num_prefill=_POOL_SIZE if args.prefill is None else args.prefill,
        num_decode=args.decode or _POOL_SIZE,
        kv_cache_tokens=args.kv_cache_tokens,
        max_num_seqs=args.max_num_seqs,
        timing=replace(profile.timing, step_tokens=step_tokens),
        router=RouterSettings.take_from(settings.router),
        speedup=args.speedup,
        sends_kv_events=settings.kv_events_config.enable_kv_cache_events,
        rules=AutoscaleConfig.of(settings),
        autoscales=args.autoscale,
    )
    try:
        (_size if args.find_size else _compare)(args, trace, scenario, profile.description)
    except OSError as error:
        if not error.filename:
            raise
        raise SettingsError(f"cannot write {error.filename}: {error.strerror}") from error


def _size(args: argparse.Namespace, trace: Trace, scenario: Scenario, profile: str) -> None:
    with Console(stderr=True).status("Replaying") as status:
        capacity = plan_capacity(
            trace,
            scenario,
            args.attainment,
            args.max_workers,
            lambda prefill, decode: status.update(f"Replaying on {prefill} + {decode} workers"),
        )
    title = printable(f"{len(trace)} requests at {args.speedup:g}x. Timing: {profile}")
    if args.json:
        sizes = [
            {"workers": each.workers, "prefill": each.prefill, "decode": each.decode}
            | asdict(each.summary)
            for each in capacity.tried
        ]
        fewest = sizes[capacity.tried.index(capacity.fewest)] if capacity.fewest else {}
        print(
            json.dumps({"workers": None} | fewest | {"profile": profile, "sizes": sizes}, indent=2)
        )
    else:
        print(title)
        Console().print(charts.sizes_table(capacity))
    if args.plot:
        charts.plot_sizes(capacity, title, args.plot)
    goal = f"{args.attainment:.0%} of requests within the targets"
    if not (size := capacity.fewest):
        best = max((each.summary.attainment for each in capacity.tried), default=0)
        raise SettingsError(
            f"no size up to {args.max_workers} workers keeps {goal}, the best only {best:.0%}; "
            "raise --ttft-ms, --itl-ms or --max-workers"
        )
    if not args.json:
        split = f"--prefill {size.prefill} --decode {size.decode}{' --autoscale' * args.autoscale}"
        print(f"The fewest that keep {goal}: {split}")


def _compare(args: argparse.Namespace, trace: Trace, scenario: Scenario, profile: str) -> None:
    policies = expand_sweep(scenario.router, _axes(args))
    errors = Console(stderr=True)
    shown = track(
        policies.items(),
        "Replaying",
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )

    def summarize(policy: RouterSettings) -> Summary:
        return replay(trace, replace(scenario, router=policy))

    runs = [SweepRun(label, policy, summarize(policy)) for label, policy in shown]
    best, tied = keep_defaults_on_ties(runs, args.objective, scenario.router, summarize)
    verdict = _verdict(args, best, tied)
    title = printable(
        f"{len(trace)} requests at {args.speedup:g}x, on {scenario.num_prefill} prefill and "
        f"{scenario.num_decode} decode workers{' at first' * args.autoscale}. Timing: {profile}"
    )
    _print(args, runs, best, title, profile)
    if len(runs) > 1 and (tied or not args.json):
        print(verdict, file=sys.stderr if args.json else sys.stdout)
    if args.plot:
        charts.plot(runs, title, args.plot)
    if args.write_config:
        config = as_config(best.policy, f"For {title}", verdict if len(runs) > 1 else "")
        args.write_config.write_text(config, encoding="utf-8")


def _verdict(args: argparse.Namespace, best: SweepRun, tied: list[str]) -> str:
    if not tied:
        return f"Best by {args.objective}: {best.label}"
    values = {key: getattr(best.policy, key) for key in _axes(args)}
    kept = label_of({key: values.pop(key) for key in tied})
    tie = f"Runs tie by {args.objective} on {' and '.join(tied)}, so the defaults are kept: {kept}"
    return f"Best by {args.objective}: {label_of(values)}. {tie}" if values else tie


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TRACE [options]"
    parser.add_argument(
        "trace", metavar="TRACE", type=Path, help="JSON Lines: see docs/guides/tuning.md."
    )
    add = parser.add_argument_group("Replay").add_argument
    count, default = number(int, 1, 2**31), "Default: %(default)s."
    pool = f"Default: {_POOL_SIZE}."
    add("--limit", metavar="N", type=count, help="Only the first N requests.")
    add("--speedup", metavar="X", type=number(float, 1e-6, 1e6), default=1.0, help=default)
    add("--prefill", metavar="N", type=number(int, 0, 4096), help=pool)
    add("--decode", metavar="N", type=number(int, 1, 4096), help=pool)
    add("--kv-cache-tokens", metavar="N", type=count, default=1 << 20, help=default)
    add("--max-num-seqs", metavar="N", type=count, default=256, help=default)
    add("--max-num-batched-tokens", metavar="N", type=count, help="Default: the profile's.")
    add("--profile", metavar="FILE", type=Path, help=f"Default: {H100_8B.description}.")
    add("--autoscale", action="store_true", help="Switch roles as `baton autoscale` would.")
    add = parser.add_argument_group("Capacity planning").add_argument
    add("--find-size", action="store_true", help="Find the fewest workers, and their best split.")
    share = f"Of requests, that must meet both targets. {default}"
    add("--attainment", metavar="SHARE", type=number(float, 0.01, 1), default=0.9, help=share)
    add("--max-workers", metavar="N", type=number(int, 1, 4096), default=64, help=default)
    add = parser.add_argument_group("Comparing").add_argument
    modes = ",".join(get_args(RouterMode))
    add("--compare", metavar="MODES", nargs="?", const=modes, help="Between commas. Bare: all.")
    add("--sweep", metavar="KEY=A,B", action="append", default=[], help="A [router] key's values.")
    add("--objective", choices=OBJECTIVES, default="goodput", help=f"What is best. {default}")
    add("--write-config", metavar="FILE", type=Path, help="Write the best policy to a new file.")
    add("--plot", metavar="FILE", type=Path, help=f"A {' or '.join(PLOT_SUFFIXES)} file.")
    add("--json", action="store_true", help="The best run's figures, and with several, all runs.")


def _axes(args: argparse.Namespace) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for sweep in [f"mode={args.compare}"] * bool(args.compare) + args.sweep:
        key, _, listed = sweep.partition("=")
        key = key.strip().replace("-", "_").removeprefix("router.").removeprefix("router_")
        if not (values := [value.strip() for value in listed.split(",") if value.strip()]):
            raise SettingsError(f"--sweep {sweep} needs values, as in ageing=1,2,4")
        axes[key] = list(dict.fromkeys(axes.get(key, []) + values))
    return axes


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the replays, which may take long."""
    if args.find_size and (args.compare or args.sweep or args.write_config):
        raise SettingsError(
            "--find-size takes one policy; leave out --compare, --sweep and --write-config"
        )
    if args.find_size and (args.prefill, args.decode) != (None, None):
        raise SettingsError("--find-size chooses the pools; leave out --prefill and --decode")
    if args.plot:
        check_plot(args.plot)
    if path := args.write_config:
        if path.exists():
            raise SettingsError(f"{path} exists; --write-config needs a new file")
        if not path.parent.is_dir():
            raise SettingsError(f"cannot write {path}: there is no folder {path.parent}")


def _print(
    args: argparse.Namespace, runs: list[SweepRun], best: SweepRun, title: str, profile: str
) -> None:
    def figures(run: SweepRun) -> dict[str, object]:
        return asdict(run.summary) | {"router": run.policy.model_dump()}

    if args.json:
        others = {"runs": [figures(run) for run in runs]} if len(runs) > 1 else {}
        print(json.dumps(figures(best) | {"profile": profile} | others, indent=2))
        return
    print(title)
    Console().print(charts.table(runs))
    if args.autoscale:
        print(f"Roles switched {best.summary.role_switches} times.")
