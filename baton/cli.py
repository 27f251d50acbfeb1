"""The `baton` command. Imports wait until a command is chosen, so that help comes at once."""

import argparse
import io
import os
import signal
import sys
from typing import NoReturn

from baton import __version__
from baton.runtime.errors import BatonError, SettingsError

COMMANDS = {
    "serve": "Run a whole cluster on this machine.",
    "run": "Chat with a model in the terminal, or run a batch of requests.",
    "frontend": "Run the HTTP API and its router.",
    "router": "Run a router of its own, for several frontends to share.",
    "prefill-worker": "Run a worker that computes prompts for decode workers.",
    "decode-worker": "Run a worker that generates replies.",
    "embed-worker": "Run a worker that embeds or reranks texts.",
    "status": "Show a running cluster's workers, load and recent requests.",
    "drain": "Move a worker's requests to others, and then end it.",
    "role": "Switch a worker between prefill and decode, keeping its weights and cache.",
    "autoscale": "Fit the pools to the traffic: switch roles, and say how many workers it takes.",
    "doctor": "Check this machine, and say how to mend what is wrong.",
    "replay": "Try policies and cluster sizes on recorded traffic, on a virtual clock.",
    "bench": "Put load on any OpenAI-compatible server, and measure it.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}; see `{self.prog} --help`")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's name may be in any script.
    # Ctrl-C must end a download or a load at once. A running service sets its own handler.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        command, arguments = _choose_command(sys.argv[1:])
        _run(command, arguments)
    except BatonError as error:
        from baton.runtime.logs import printable

        sys.exit(f"baton: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`. Python would try the pipe once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _choose_command(arguments: list[str]) -> tuple[str, list[str]]:
    parser = Parser(
        prog="baton",
        description="Serve large language models with prefill and decode in separate pools.",
        epilog="Start with `baton serve`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"baton {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    return command, arguments[1:]


def _run(command: str, arguments: list[str]) -> None:
    parser = Parser(f"baton {command}", description=COMMANDS[command])
    # Libraries read these as they load. Idle BLAS threads would only take cores from the kernels.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if command == "status":
        from baton.status_command import run_status

        return run_status(parser, arguments)
    if command in ("drain", "role"):
        from baton.worker_commands import run_drain, run_role

        return (run_drain if command == "drain" else run_role)(parser, arguments)
    if command == "autoscale":
        from baton.autoscale_command import run_autoscale

        run_autoscale(parser, arguments)
    if command == "run":
        from baton.run.command import run_model

        return run_model(parser, arguments)
    if command == "doctor":
        from baton.doctor.command import run_doctor

        return run_doctor(parser, arguments)
    if command == "replay":
        from baton.replay_command import run_replay

        return run_replay(parser, arguments)
    if command == "bench":
        from baton.bench_command import run_bench

        return run_bench(parser, arguments)
    from baton.flags import parse_settings
    from baton.runtime.logs import configure_logging

    settings = parse_settings(parser, arguments)
    configure_logging(command, settings.log_level, settings.log_format)

    from baton.process import run_command

    return run_command(command, settings)
