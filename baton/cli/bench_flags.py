"""The flags of `baton bench`, with their defaults and checks."""

import argparse
import json
import os
import secrets
from pathlib import Path

from baton.cli.arguments import PLOT_SUFFIXES, check_plot, flag_adder, number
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
_MIN_REQUESTS = 64
_EPILOG = """
Requests are streamed and greedy. Each opens a new connection, which counts toward its TTFT. Proxy
variables are ignored, and SSL_CERT_FILE names a private CA. Exit status: 0 if any request
succeeded; 1 if none did, or a flag or file is wrong; 130 after SIGINT or SIGTERM, with a report of
the requests that had ended. See docs/guides/tuning.md.
"""


def parse_bench(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    _add_arguments(parser)
    args = parser.parse_args(arguments)
    args.workload = args.workload or ("trace" if args.trace else "random")
    if args.speedup and (args.concurrency or args.rate):
        raise SettingsError("--speedup is for a trace's own times, not --concurrency or --rate")
    _fill_workload(args)
    if args.workload != "trace":
        args.concurrency = args.concurrency or (None if args.rate else _CONCURRENCY)
        conversations = 4 * (args.concurrency or 0)
        args.requests = args.requests or max(_MIN_REQUESTS, conversations * (args.turns or 1))
    if args.seed is None:  # With a fixed default, a second run would hit the prefix cache.
        args.seed = secrets.randbelow(1_000_000)
    args.url = args.url or os.environ.get("BATON_URL") or _DEFAULT_URL
    from_variable = os.environ.get("BATON_API_KEY") or os.environ.get("OPENAI_API_KEY", "")
    key = from_variable if args.api_key is None else args.api_key
    args.api_key = key.strip() or None
    if args.plot:
        check_plot(args.plot)
    return args


def _fill_workload(args: argparse.Namespace) -> None:
    own_flags = _WORKLOADS[args.workload]
    for workload, flags in _WORKLOADS.items():
        for key in flags:
            if key not in own_flags and getattr(args, key) is not None:
                flag = f"--{key.replace('_', '-')}"
                raise SettingsError(f"{flag} is for --workload {workload}, not {args.workload}")
    for key, default in own_flags.items():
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
    parser.epilog = _EPILOG
    count, length, positive = number(int, 1, 10**6), number(int, 1, 2**24), number(float, 1e-6, 1e9)

    add = flag_adder(parser.add_argument_group("Server"))
    add("--url", f"The scheme and /v1 are optional. Default: BATON_URL, or {_DEFAULT_URL}.")
    add("--model", "Default: the only model that /v1/models lists.", metavar="NAME")
    add("--api-key", "Never printed. Default: BATON_API_KEY, or OPENAI_API_KEY.", metavar="KEY")
    add("--chat", "Use /v1/chat/completions instead of /v1/completions.", action="store_true")
    text = "Fields to set in each request. A null removes the field."
    add("--extra-body", text, metavar="JSON", type=_json_object, default={})
    text = "Seconds allowed for a whole request. Default: 600."
    add("--timeout", text, metavar="S", type=positive, default=600)

    load = parser.add_argument_group("Load")
    add = flag_adder(load.add_mutually_exclusive_group())
    text = f"Keep N conversations in flight. Default: {_CONCURRENCY}, or a trace's own times."
    add("--concurrency", text, metavar="N", type=count)
    text = "Start R conversations a second at Poisson times, however far behind the server is."
    add("--rate", text, metavar="R", type=positive)
    text = (
        f"The total to send. Default: 4 rounds of the concurrency and at least {_MIN_REQUESTS}, "
        "or the whole trace."
    )
    load.add_argument("--requests", metavar="N", type=count, help=text)

    add = flag_adder(parser.add_argument_group("Workload"))
    add("--workload", "Default: random, or trace if --trace is given.", choices=_WORKLOADS)
    add("--input-length", "Tokens in a prompt or turn. Default: 256.", metavar="N", type=length)
    add("--output-length", "Tokens in a reply. Default: 64.", metavar="N", type=length)
    text = "Tokens in a shared prefix. Default: 3/4 of --input-length."
    add("--prefix-length", text, metavar="N", type=length)
    add("--prefixes", "The number of shared prefixes. Default: 4.", metavar="N", type=count)
    add("--turns", "Turns in a multi-turn conversation. Default: 4.", metavar="N", type=count)
    add("--trace", "Recorded traffic, as for `baton replay`.", metavar="FILE", type=Path)
    add("--speedup", "Play the trace X times as fast. Default: 1.", metavar="X", type=positive)
    text = "Fixes the prompts and times. Default: a new seed, so that no prompt is already cached."
    add("--seed", text, metavar="N", type=number(int, 0, 2**63))
    add("--text", "Send words, for a server that does not accept token ids.", action="store_true")
    text = "A folder or hub id. Prompts are then words of exactly one token each."
    add("--tokenizer", text, metavar="MODEL")

    add = flag_adder(parser.add_argument_group("Report"))
    text = "target for goodput. Default: 5 times the idle server's."
    add("--ttft-ms", f"The TTFT {text}", metavar="MS", type=positive)
    add("--itl-ms", f"The mean ITL {text}", metavar="MS", type=positive)
    add("--json", "Print the report as one JSON object.", action="store_true")
    text = f"Plot TTFT, ITL and throughput to a {' or '.join(PLOT_SUFFIXES)} file."
    add("--plot", text, metavar="FILE", type=Path)


def _json_object(text: str) -> dict[str, object]:
    try:
        fields = json.loads(text)
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object, as in '{"temperature": 0.7}'""")
    return fields
