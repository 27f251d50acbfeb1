"""`baton bench`: builds a workload from the flags, runs it and prints the report."""

import asyncio
import gc
import json
import signal
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from baton.cli.arguments import parse_url
from baton.cli.bench_flags import parse_bench
from baton.planner.bench import datasets, preflight, report_view
from baton.planner.bench.client import BenchServer, RequestResult
from baton.planner.bench.datasets import Dataset, PromptGenerator
from baton.planner.bench.goodput import GoodputTargets, measure_idle
from baton.planner.bench.load import Measurement, Workload, closed_loop, measure, open_loop
from baton.planner.bench.report import Report, report
from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.model_files.locate import find_tokenizer
from baton.runtime.model_files.text_files import load_text_files
from baton.runtime.telemetry.logs import printable
from baton.runtime.traffic_trace import TrafficTrace, read_traffic_trace


def run_bench(parser: ArgumentParser, arguments: list[str]) -> None:
    uvloop.run(_bench(parse_bench(parser, arguments)))


async def _bench(args: Namespace) -> None:
    url = str(parse_url(args.url))
    server = BenchServer(url, args.model, args.api_key, args.extra_body, args.chat, args.timeout)
    traffic = read_traffic_trace(args.trace, args.requests) if args.trace else []
    prompts = PromptGenerator(_vocabulary(args), args.seed)

    models, notes = await preflight.list_models(server), []
    server = preflight.choose_model(server, models)
    await preflight.warm_up(server, prompts, models)
    if models and server.model not in models:
        listed = preflight.format_models(models)
        notes.append(f"The server accepted {server.model}, but lists only {listed}.")

    stderr, dataset = Console(stderr=True), _dataset(args, prompts, traffic)
    targets = GoodputTargets(args.ttft_ms, args.itl_ms)
    if args.ttft_ms is None or args.itl_ms is None:
        if stderr.is_terminal:
            stderr.print("Timing the idle server, to set the goodput targets.", style="dim")
        targets = replace(targets, idle=await measure_idle(server, prompts, dataset))
    workload, pace = _schedule(args, dataset, traffic)
    measured = await _measure_with_progress(server, workload, stderr)

    title = printable(
        f"{server.model or 'The model'} at {server.public_url}: {args.workload} "
        f"{'chats' if args.chat else 'prompts'} of {prompts.vocabulary.description}, {pace}, "
        f"seed {args.seed}"
    )
    result = report(measured, targets, notes)
    _print(args, server, result, title)
    if args.plot:
        try:
            report_view.plot(measured, result, title, args.plot)
        except OSError as error:
            raise SettingsError(f"cannot write {args.plot}: {error.strerror}") from error
    if result.unfinished:
        sys.exit(130)
    if not result.succeeded:
        raise Unavailable(f"every request failed ({result.failures[0].cause})")


def _vocabulary(args: Namespace) -> datasets.Vocabulary:
    if args.tokenizer:
        text_files = load_text_files(find_tokenizer(args.tokenizer))
        return datasets.single_token_words(text_files.tokenizer)
    # Replies arrive as text, so multi-turn prompts, which include them, must be text too.
    is_text = args.text or args.chat or args.workload == "multi-turn"
    return datasets.COMMON_WORDS if is_text else datasets.TOKEN_IDS


def _dataset(args: Namespace, prompts: PromptGenerator, traffic: TrafficTrace) -> Dataset:
    sizes = args.requests, args.input_length, args.output_length
    match args.workload:
        case "trace":
            return prompts.from_traffic_trace(traffic)
        case "shared-prefix":
            return prompts.shared_prefix(*sizes, args.prefix_length, args.prefixes)
        case "multi-turn":
            return prompts.multi_turn(*sizes, args.turns)
        case _:
            return prompts.random(*sizes)


def _schedule(args: Namespace, dataset: Dataset, traffic: TrafficTrace) -> tuple[Workload, str]:
    """Return the workload, and a description of its arrival pattern for the title."""
    conversations = dataset.conversations
    if args.concurrency:
        return closed_loop(conversations, args.concurrency), f"{args.concurrency} at once"
    if args.rate:
        times_s = datasets.poisson_arrivals(len(conversations), args.rate, args.seed)
        return open_loop(conversations, times_s), f"{args.rate:g} a second"
    times_s = datasets.recorded_arrivals(traffic, args.speedup)
    return open_loop(conversations, times_s), f"at {args.speedup:g}x"


async def _measure_with_progress(
    server: BenchServer, workload: Workload, console: Console
) -> Measurement:
    """Run the workload with a progress bar. SIGINT or SIGTERM ends it early."""
    stop, num_failed = asyncio.Event(), 0
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    progress = Progress(
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"),
        console=console,
        transient=True,
        refresh_per_second=2,  # Redrawing delays the timing of tokens.
        disable=not console.is_terminal,
    )
    task = progress.add_task("", total=workload.num_requests)

    def advance(reply: RequestResult) -> None:
        nonlocal num_failed
        num_failed += reply.error is not None
        progress.update(task, advance=1, description=f"[red]{num_failed} failed" * bool(num_failed))

    gc.freeze()  # A full garbage collection would look like a stall of the server.
    with progress:
        return await measure(server, workload, advance, stop)


def _print(args: Namespace, server: BenchServer, result: Report, title: str) -> None:
    if args.json:
        setup = {"url": server.public_url, "model": server.model}
        setup |= {key: getattr(args, key) for key in ("workload", "concurrency", "rate", "seed")}
        print(json.dumps(setup | asdict(result), indent=2))
        return
    print(title, "", *report_view.lines(result), sep="\n")
    if result.succeeded:
        Console().print(report_view.table(result))
    for line in report_view.footnotes(result):
        print(printable(line))
