"""`baton bench`."""

import argparse
import asyncio
import gc
import json
import signal
import sys
from dataclasses import asdict

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from baton.cli.arguments import parse_url
from baton.cli.bench_flags import parse_bench
from baton.planner.bench import preflight, report_view
from baton.planner.bench.datasets import (
    Dataset,
    PromptGenerator,
    poisson_arrivals,
    recorded_arrivals,
)
from baton.planner.bench.goodput import GoodputTargets, measure_idle
from baton.planner.bench.load import (
    BenchServer,
    Measurement,
    RequestResult,
    Workload,
    closed_loop,
    measure,
    open_loop,
)
from baton.planner.bench.report import Report, report
from baton.planner.bench.vocabulary import COMMON_WORDS, TOKEN_IDS, Vocabulary, single_token_words
from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.model_files.locate import find_tokenizer
from baton.runtime.model_files.text_files import load_text_files
from baton.runtime.telemetry.logs import printable
from baton.runtime.traffic_trace import RecordedRequest, read_traffic_trace


def run_bench(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    args = parse_bench(parser, arguments)
    uvloop.run(_bench(args))


async def _bench(args: argparse.Namespace) -> None:
    url = str(parse_url(args.url))
    target = BenchServer(url, args.model, args.api_key, args.extra_body, args.chat, args.timeout)
    trace = read_traffic_trace(args.trace, args.requests) if args.trace else []
    writer = PromptGenerator(_lexicon(args), args.seed)

    models, notes = await preflight.list_models(target), []
    target = preflight.choose_model(target, models)
    await preflight.warm_up(target, writer, models)
    if models and target.model not in models:
        notes.append(f"The server took {target.model}, but lists only {preflight.listed(models)}.")

    errors, script = Console(stderr=True), _script(args, writer, trace)
    targets = GoodputTargets(args.ttft_ms, args.itl_ms)
    if args.ttft_ms is None or args.itl_ms is None:
        if errors.is_terminal:
            errors.print("Timing the idle server, for goodput's targets.", style="dim")
        targets = GoodputTargets(
            args.ttft_ms, args.itl_ms, await measure_idle(target, writer, script)
        )
    workload, pace = _paced(args, script, trace)
    measured = await _measure_shown(target, workload, errors)

    title = printable(
        f"{target.model or 'The model'} at {preflight.shown_url(target)}: {args.workload} "
        f"{'chats' if args.chat else 'prompts'} of {writer.lexicon.description}, {pace}, "
        f"seed {args.seed}"
    )
    figures = report(measured, targets, notes)
    _print(args, target, figures, title)
    if args.plot:
        try:
            report_view.plot(measured, figures, title, args.plot)
        except OSError as error:
            raise SettingsError(f"cannot write {args.plot}: {error.strerror}") from error
    if figures.unfinished:
        sys.exit(130)
    if not figures.succeeded:
        raise Unavailable(f"every request failed ({figures.failures[0].cause})")


def _lexicon(args: argparse.Namespace) -> Vocabulary:
    if args.tokenizer:
        return single_token_words(load_text_files(find_tokenizer(args.tokenizer)).tokenizer)
    # Replies come as text, so a prompt that carries them is text too.
    return COMMON_WORDS if args.text or args.chat or args.workload == "multi-turn" else TOKEN_IDS


def _script(
    args: argparse.Namespace, writer: PromptGenerator, trace: list[RecordedRequest]
) -> Dataset:
    shape = args.requests, args.input_length, args.output_length
    match args.workload:
        case "trace":
            return writer.trace(trace)
        case "shared-prefix":
            return writer.shared_prefix(*shape, args.prefix_length, args.prefixes)
        case "multi-turn":
            return writer.multi_turn(*shape, args.turns)
        case _:
            return writer.random(*shape)


def _paced(
    args: argparse.Namespace, script: Dataset, trace: list[RecordedRequest]
) -> tuple[Workload, str]:
    """The workload, and its pace in words."""
    conversations = script.conversations
    if args.concurrency:
        return closed_loop(conversations, args.concurrency), f"{args.concurrency} at once"
    if args.rate:
        times_s = poisson_arrivals(len(conversations), args.rate, args.seed)
        return open_loop(conversations, times_s), f"{args.rate:g} a second"
    return open_loop(conversations, recorded_arrivals(trace, args.speedup)), f"at {args.speedup:g}x"


async def _measure_shown(target: BenchServer, workload: Workload, console: Console) -> Measurement:
    """With a progress bar, and until Ctrl-C."""
    stop, num_failed = asyncio.Event(), 0
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    progress = Progress(
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"),
        console=console,
        transient=True,
        refresh_per_second=2,  # Drawing holds up the timing of tokens.
        disable=not console.is_terminal,
    )
    task = progress.add_task("", total=workload.num_requests)

    def advance(reply: RequestResult) -> None:
        nonlocal num_failed
        num_failed += reply.error is not None
        progress.update(task, advance=1, description=f"[red]{num_failed} failed" * bool(num_failed))

    gc.freeze()  # A full collection of the imports would pass for a stall of the server.
    with progress:
        return await measure(target, workload, advance, stop)


def _print(args: argparse.Namespace, target: BenchServer, figures: Report, title: str) -> None:
    if args.json:
        setup = {"url": preflight.shown_url(target), "model": target.model}
        setup |= {key: getattr(args, key) for key in ("workload", "concurrency", "rate", "seed")}
        print(json.dumps(setup | asdict(figures), indent=2))
        return
    print(title, "", *report_view.lines(figures), sep="\n")
    if figures.succeeded:
        Console().print(report_view.table(figures))
    for line in report_view.footnotes(figures):
        print(printable(line))
