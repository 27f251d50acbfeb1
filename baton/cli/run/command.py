"""The flags of `baton run`, and the choice between its three ways to work."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from baton.cli.arguments import number, parse_url
from baton.cli.flags import parse_command
from baton.cli.run.batch import Batch, open_batch, run_batch
from baton.cli.run.chat import Conversation, converse
from baton.cli.run.server import Json, Server
from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.settings.commands import RunSettings
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.runtime.telemetry.logs import configure_logging, printable
from baton.runtime.text_encoding import decode_text


def run_model(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    settings, args = parse_command(_with_flags(parser), arguments, RunSettings)
    if args.batch and (args.prompt is not None or args.system):
        parser.error("--batch takes its prompts from its file")
    if args.output and not args.batch:
        parser.error("--output is for --batch")
    configure_logging("run", "error")
    names = "max_tokens", "temperature", "top_p", "seed"
    fields = {name: value for name in names if (value := getattr(args, name)) is not None}
    if args.batch:
        return _run_batch(settings, args, fields)
    question = _question(args.prompt)
    with _server(settings, args.url) as server, httpx.Client(**server.client_options()) as http:
        opening = [{"role": "system", "content": args.system}] if args.system else []
        conversation = Conversation(server, http, fields, opening)
        return converse(conversation) if question is None else conversation.answer(question)


def _with_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.usage = "%(prog)s [MODEL] [options]"
    add = parser.add_argument
    add("MODEL", nargs="?", help=f"A hub id, a path or repo:quant. Default: {DEFAULT_MODEL}.")
    add(
        "--url", help="A running frontend, in place of loading a model. MODEL is then a name there."
    )
    add("--prompt", "-p", metavar="TEXT", help="Answer this and end. Piped text is added to it.")
    add("--system", metavar="TEXT", help="The system message.")
    add("--max-tokens", type=number(int, 1, 2**31), metavar="N", help="Of each reply.")
    add("--temperature", type=number(float, 0, 2), metavar="T")
    add("--top-p", type=number(float, 0, 1), metavar="P")
    add("--seed", type=number(int, 0, 2**63), metavar="N")
    add("--batch", type=Path, metavar="FILE", help="JSON Lines in OpenAI's batch format, or -.")
    add("--output", "-o", type=Path, metavar="FILE", help="For its results. Run again to resume.")
    add("--concurrency", type=number(int, 1, 512), default=64, metavar="N", help="Default: 64.")
    return parser


def _question(prompt: str | None) -> str | None:
    """None for a conversation."""
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    if prompt is None and not is_piped:
        return None
    piped = (
        decode_text(sys.stdin.buffer.read(), "standard input", SettingsError) if is_piped else ""
    )
    if not (question := "\n\n".join(filter(None, [prompt, piped.strip()]))):
        raise SettingsError("there is nothing to answer; give --prompt, or pipe some text in")
    return question


def _run_batch(settings: RunSettings, args: argparse.Namespace, fields: Json) -> None:
    output = None if str(args.output) == "-" else args.output
    with open_batch(args.batch, output, fields | {"model": settings.model}) as batch:
        try:
            if batch.lines or batch.origins:  # Even finished results may be another model's.
                with _server(settings, args.url) as server:
                    asyncio.run(run_batch(batch, server, fields, args.concurrency))
            else:
                batch.resume()
        except Unavailable as error:
            raise Unavailable(f"{error}; {_stopped(batch, output)}") from error
        except (KeyboardInterrupt, SystemExit):
            print(_stopped(batch, output), file=sys.stderr)
            raise
    if count := batch.num_unattributed:
        print(f"earlier results that do not say which model gave them: {count}", file=sys.stderr)
    num_good, problems = batch.num_earlier + batch.num_succeeded, batch.problems
    earlier = f" ({batch.num_earlier} of them in an earlier run)" if batch.num_earlier else ""
    print(f"{num_good} succeeded{earlier}, and {len(problems)} failed", file=sys.stderr)
    if problems:
        sys.exit(f"the first failure was on {printable(problems[0])}")


def _stopped(batch: Batch, output: Path | None) -> str:
    advice = "run it again to resume" if output else "only a run with --output can resume"
    return f"stopped with {batch.num_earlier + batch.num_succeeded} of {batch.total} done; {advice}"


@contextmanager
def _server(settings: RunSettings, url: str | None) -> Iterator[Server]:
    with ExitStack() as stack:
        if url:
            parse_url(url)
            server = Server(url, next(iter(settings.api_key), None), settings.model)
        else:
            from baton.cli.run.local import serving_locally  # A client needs none of the engine.

            own = settings.model_copy(update={"model": settings.model or DEFAULT_MODEL})
            name = next(iter(own.served_model_name), own.model)
            server = Server(*stack.enter_context(serving_locally(own)), name, is_own=True)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # Until now, it ended the process.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        yield server
