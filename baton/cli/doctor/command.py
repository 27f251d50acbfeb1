"""The command line of `baton doctor`, and its report as text or JSON."""

import argparse
import json
import sys
import textwrap
from collections import Counter
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from baton.cli.doctor.checks import examine
from baton.cli.doctor.finding import Finding, pluralize
from baton.cli.flags import parse_command
from baton.runtime.settings.commands import ServeSettings
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.runtime.telemetry.logs import printable

_STYLES = {"ok": "green", "note": "dim", "warning": "bold yellow", "failure": "bold red"}
_LEVEL_WIDTH, _CHECK_WIDTH = 8, 10
_MIN_TEXT_WIDTH = 20


def run_doctor(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.epilog = (
        "Give it the flags, variables or --config that you would serve with. A warning means that "
        "Baton starts, but something is slow, unused or at risk. A failure means that it would not "
        "start or would run out of memory, and makes the exit status 1. Beside a running Baton, "
        "give --port 0. To check a machine with one worker, give --prefill 0."
    )
    parser.add_argument("MODEL", nargs="?", help=f"Same as --model. Default: {DEFAULT_MODEL}.")
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    settings, args = parse_command(parser, arguments, ServeSettings)
    console, findings = Console(soft_wrap=True), []
    for finding in examine(settings):
        findings.append(finding)
        if not args.json:
            console.print(_render(finding, console.width))
    counts = Counter[str](finding.level for finding in findings)
    if args.json:
        report = {"ok": not counts["failure"], "findings": [asdict(each) for each in findings]}
        print(json.dumps(report, indent=2))
    else:
        totals = ", ".join(pluralize(counts[level], level) for level in ("failure", "warning"))
        console.print(Text(f"\n{totals}."))
    if counts["failure"]:
        sys.exit(1)


def _render(finding: Finding, width: int) -> Text:
    margin = _LEVEL_WIDTH + _CHECK_WIDTH
    newline = "\n" + " " * margin
    # A flag or a path is never split, so that it can be copied.
    wrapper = textwrap.TextWrapper(
        max(width - margin, _MIN_TEXT_WIDTH), break_long_words=False, break_on_hyphens=False
    )
    text = Text.assemble(
        (finding.level.ljust(_LEVEL_WIDTH), _STYLES[finding.level]),
        finding.check.ljust(_CHECK_WIDTH),
        newline.join(wrapper.wrap(printable(finding.message))),
    )
    if finding.remedy:
        lines = wrapper.wrap(f"Remedy: {printable(finding.remedy)}")
        text.append(newline + newline.join(lines), "cyan")
    return text
