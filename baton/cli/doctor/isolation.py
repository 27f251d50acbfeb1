"""Runs the doctor's probes in subprocesses, so that a crash or a hang becomes a finding.

Native libraries and drivers may do either, so the checks import Baton's heavier modules only inside
the functions that `run_isolated` calls. Each probe has 60 s.
"""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

from pydantic import TypeAdapter

from baton.cli.doctor.finding import Finding
from baton.runtime.errors import one_line

_T = TypeVar("_T")

ROOT = Path("/")
_TIMEOUT_S = 60.0  # Importing torch from a cold network disk takes a good part of this.
_MAX_QUOTE_CHARS = 300


@dataclass(frozen=True, slots=True)
class ProbeFailure:
    """The result of a probe that crashed, hung or raised."""

    reason: str


def try_read(file: Path) -> str:
    """Returns "" for an unreadable file. In a container, much of /sys and /proc is unreadable."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def nearest_existing(folder: Path) -> Path:
    """`folder` or its nearest existing parent, where access can be tested without creating it."""
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def run_program(command: Sequence[str], timeout_s: float, stdin: bytes = b"") -> str | ProbeFailure:
    """Returns the program's standard output."""
    # These are files because a pipe would stay open as long as any child of the program lives.
    with (
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        given.write(stdin)
        given.seek(0)
        try:
            process = subprocess.Popen(command, stdin=given, stdout=output, stderr=errors)
            status = process.wait(timeout_s)
        except OSError as error:
            return ProbeFailure(f"it cannot be run: {error.strerror}")
        except subprocess.TimeoutExpired:
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver never exits.
                process.wait(1)
            return ProbeFailure(f"it gave no answer in {timeout_s:g} s")
        output.seek(0)
        errors.seek(0)
        text, error_text = output.read(), errors.read()
    if status < 0:
        return ProbeFailure(f"it crashed: {signal.strsignal(-status)}")
    if status > 0:
        words = " ".join((text + error_text).split())
        return ProbeFailure(words[-_MAX_QUOTE_CHARS:] or f"it ended with status {status}")
    return text


def run_isolated(function: Callable[[], _T], timeout_s: float = _TIMEOUT_S) -> _T | ProbeFailure:
    """Calls `function` in a new Python. Its annotations say how to pass values as JSON."""
    call = partial(function)  # This flattens `function` if it is already a partial.
    *inputs, output_type = _adapters(call.func)
    pairs = zip(inputs, call.args, strict=True)
    # Defaults are left out, because placement depends on which settings the user gave.
    arguments = [kind.dump_python(each, mode="json", exclude_unset=True) for kind, each in pairs]
    request = json.dumps([f"{call.func.__module__}:{call.func.__name__}", arguments])
    with tempfile.TemporaryDirectory(prefix="baton-doctor-") as folder:
        answer = Path(folder, "answer")
        # -P keeps files in the working directory from shadowing libraries.
        command = [sys.executable, "-P", "-c", f"import {__name__} as p; p.answer()", str(answer)]
        outcome = run_program(command, timeout_s, stdin=request.encode())
        if isinstance(outcome, ProbeFailure):
            return outcome
        if not answer.exists():
            return ProbeFailure("it ended without an answer")
        problem, value = json.loads(answer.read_text())
    return ProbeFailure(problem) if problem else cast(_T, output_type.validate_python(value))


def check_isolated(
    name: str, check: Callable[[], Finding | list[Finding]], problem: str, remedy: str
) -> list[Finding]:
    """Runs a whole check in a subprocess. If that fails, `problem` and `remedy` are the finding."""
    found = run_isolated(check)
    if isinstance(found, ProbeFailure):
        return [Finding("failure", name, f"{problem} ({found.reason})", remedy)]
    return found if isinstance(found, list) else [found]


def answer() -> None:
    """The entry point of the subprocess that `run_isolated` starts."""
    try:
        name, arguments = json.load(sys.stdin)
        *inputs, output_type = _adapters(function := pkgutil.resolve_name(name))
        result = function(*map(TypeAdapter.validate_python, inputs, arguments))
        outcome = [None, output_type.dump_python(result, mode="json")]
    except Exception as error:
        outcome = [describe_error(error), None]
    Path(sys.argv[1]).write_text(json.dumps(outcome))
    os._exit(0)  # A library's threads and exit handlers could still hang or crash.


def _adapters(function: Callable[..., object]) -> list[TypeAdapter[Any]]:
    """Returns an adapter for each argument, followed by one for the result."""
    return [TypeAdapter(hint) for hint in get_type_hints(function).values()]


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)[:_MAX_QUOTE_CHARS]}"
