"""The arguments of `baton bench`."""

import argparse
import json
import os
import secrets
from pathlib import Path

from baton.cli.arguments import PLOT_SUFFIXES, check_plot, number
from baton.runtime.errors import SettingsError

_DEFAULT_URL = "http://127.0.0.1:8000"
_LENGTHS = {"input_length": 256, "output_length": 64}
# Each workload's own flags, with their defaults.
_WORKLOADS: dict[str, dict[str, float | None]] = {
    "random": {**_LENGTHS},
    "shared-prefix": {**_LENGTHS, "prefix_length": None, "prefixes": 4},
    "multi-turn": {**_LENGTHS, "turns": 4},
    "trace": {"trace": None, "speedup": 1.0},
}
_CONCURRENCY = 8
_FEWEST_REQUESTS = 64


def parse_bench(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """With every default filled in. Only a trace at its own pace has no concurrency or rate."""
    _add_arguments(parser)
    args = parser.parse_args(arguments)
    args.workload = args.workload or ("trace" if args.trace else "random")
    if args.speedup and (args.concurrency or args.rate):
        raise SettingsError("--speedup is for a trace's own times, not --concurrency or --rate")
    _fill_workload(args)
    if args.workload != "trace":
        args.concurrency = args.concurrency or (None if args.rate else _CONCURRENCY)
        conversations = 4 * (args.concurrency or 0)
        args.requests = args.requests or max(_FEWEST_REQUESTS, conversations * (args.turns or 1))
    if args.seed is None:  # A repeated seed would find its prompts in the server's cache.
        args.seed = secrets.randbelow(1_000_000)
    args.url = args.url or os.environ.get("BATON_URL") or _DEFAULT_URL
    from_variable = os.environ.get("BATON_API_KEY") or os.environ.get("OPENAI_API_KEY", "")
    key = from_variable if args.api_key is None else args.api_key
    args.api_key = key.strip() or None
    if not key.strip().isprintable():
        raise SettingsError("the API key holds a line break or another control character")
    if args.plot:
        check_plot(args.plot)
    return args


def _fill_workload(args: argparse.Namespace) -> None:
    own = _WORKLOADS[args.workload]
    for workload, flags in _WORKLOADS.items():
        for key in flags:
            if key not in own and getattr(args, key) is not None:
                flag = f"--{key.replace('_', '-')}"
                raise SettingsError(f"{flag} is for --workload {workload}, not {args.workload}")
    for key, default in own.items():
        if getattr(args, key) is None:
            setattr(args, key, default)
    if args.workload == "trace" and not args.trace:
        raise SettingsError("--workload trace needs --trace FILE")
    if args.workload == "shared-prefix":
        args.prefix_length = args.prefix_length or 3 * args.input_length // 4
        if args.prefix_length > args.input_length:
            raise SettingsError(
                f"--prefix-length {args.prefix_length} is part of the prompt, "
                f"but --input-length is {args.input_length}"
            )


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = "%(prog)s [options]", False
    parser.epilog = "See docs/guides/tuning.md."
    count, length, positive = number(int, 1, 10**6), number(int, 1, 2**24), number(float, 1e-6, 1e9)

    add = parser.add_argument_group("Server").add_argument
    add("--url", help=f"Default: BATON_URL, or {_DEFAULT_URL}.")
    add("--model", metavar="NAME", help="Default: the one that /v1/models lists.")
    add("--api-key", metavar="KEY", help="Default: BATON_API_KEY, or OPENAI_API_KEY.")
    add("--chat", action="store_true", help="Chat completions, in place of completions.")
    add("--extra-body", metavar="JSON", type=_fields, default={}, help="Null removes a field.")
    add("--timeout", metavar="S", type=positive, default=600, help="A request's. Default: 600.")

    pace = parser.add_argument_group("Pace")
    add = pace.add_mutually_exclusive_group().add_argument
    add("--concurrency", metavar="N", type=count, help=f"Default: {_CONCURRENCY}.")
    add("--rate", metavar="R", type=positive, help="Poisson arrivals per second.")
    requests = f"Default: 4 rounds of the concurrency and at least {_FEWEST_REQUESTS}, or a trace."
    pace.add_argument("--requests", metavar="N", type=count, help=requests)

    add = parser.add_argument_group("Workload").add_argument
    add("--workload", choices=_WORKLOADS, help="Default: random, or trace with --trace.")
    add("--input-length", metavar="N", type=length, help="In a prompt or turn. Default: 256.")
    add("--output-length", metavar="N", type=length, help="In a reply. Default: 64.")
    add("--prefix-length", metavar="N", type=length, help="Default: 3/4 of --input-length.")
    add("--prefixes", metavar="N", type=count, help="Different shared prefixes. Default: 4.")
    add("--turns", metavar="N", type=count, help="In a conversation. Default: 4.")
    add("--trace", metavar="FILE", type=Path, help="As `baton replay` takes.")
    add("--speedup", metavar="X", type=positive, help="Divides a trace's times. Default: 1.")
    add("--seed", metavar="N", type=number(int, 0, 2**63), help="Default: a new one, shown.")
    add("--text", action="store_true", help="Words, for a server that takes no token ids.")
    add("--tokenizer", metavar="MODEL", help="A folder or hub id, for words of exactly one token.")

    add = parser.add_argument_group("Report").add_argument
    add("--ttft-ms", metavar="MS", type=positive, help="Goodput's target. Default: 5x idle.")
    add("--itl-ms", metavar="MS", type=positive, help="Likewise, for a reply's mean gap.")
    add("--json", action="store_true", help="Print the figures as one object.")
    add("--plot", metavar="FILE", type=Path, help=f"A {' or '.join(PLOT_SUFFIXES)} file.")


def _fields(text: str) -> dict[str, object]:
    try:
        fields = json.loads(text)
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object, as in '{"temperature": 0.7}'""")
    return fields
