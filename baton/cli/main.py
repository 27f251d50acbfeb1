"""The `baton` command. A subcommand is imported only once chosen, so that `--help` is quick."""

import argparse
import gc
import io
import os
import signal
import sys
from pkgutil import resolve_name
from typing import NamedTuple, NoReturn

from baton import __version__
from baton.runtime.errors import BatonError, SettingsError

# Allocations between garbage collections. Python's default of 700 wastes time: imports make no
# garbage, and the messages of a step with a thousand streams are freed by reference counting.
GC_THRESHOLD = 20_000


class Command(NamedTuple):
    summary: str
    function: str = "baton.wiring.process:run_service"  # Called with (parser, arguments).


COMMANDS = {
    "serve": Command("Run a whole cluster on this machine."),
    "run": Command(
        "Chat with a model in the terminal, or run a batch of requests.",
        "baton.cli.run.command:run_model",
    ),
    "frontend": Command("Run the HTTP API and its router."),
    "router": Command("Run a standalone router, for several frontends to share."),
    "prefill-worker": Command("Run a worker that computes prompts for decode workers."),
    "decode-worker": Command("Run a worker that generates replies."),
    "embed-worker": Command("Run a worker that embeds or reranks texts."),
    "status": Command(
        "Show a running cluster's workers, load and recent requests.", "baton.cli.status:run_status"
    ),
    "drain": Command(
        "Move a worker's requests to others, and then stop it.", "baton.cli.workers:run_drain"
    ),
    "role": Command(
        "Switch a worker between prefill and decode, keeping its weights and cache.",
        "baton.cli.workers:run_role",
    ),
    "autoscale": Command(
        "Size the pools for the traffic: switch roles, and report how many workers are needed.",
        "baton.cli.autoscale:run_autoscale",
    ),
    "doctor": Command(
        "Check this machine, and say how to fix what is wrong.",
        "baton.cli.doctor.command:run_doctor",
    ),
    "replay": Command(
        "Try policies and cluster sizes on recorded traffic, on a virtual clock.",
        "baton.cli.replay:run_replay",
    ),
    "bench": Command(
        "Run a load test against any OpenAI-compatible server.", "baton.cli.bench:run_bench"
    ),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}; see `{self.prog} --help`")


def main(rewrite: str | None = None) -> None:
    """`rewrite` names a function that turns another program's arguments into Baton's."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's name may be in any script.
    # Ctrl-C must end a download or a load at once. A running service sets its own handler.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(GC_THRESHOLD)
    # Libraries read these as they load. Idle BLAS threads would only take cores from the kernels.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        arguments = sys.argv[1:]
        if not rewrite and arguments[:1] == ["run"]:  # It also stands for `dynamo-run`.
            rewrite, arguments = "baton.launch.dynamo:run_line", arguments[1:]
        if rewrite:
            arguments = resolve_name(rewrite)(arguments, os.environ)
        name = _choose_command(arguments[:1])
        summary, function = COMMANDS[name]
        resolve_name(function)(Parser(f"baton {name}", description=summary), arguments[1:])
    except BatonError as error:
        from baton.runtime.telemetry.logs import printable

        sys.exit(f"baton: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _choose_command(arguments: list[str]) -> str:
    parser = Parser(
        prog="baton",
        description="Serve large language models with prefill and decode in separate pools.",
        epilog="Start with `baton serve`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"baton {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(arguments or ["--help"]).command)
