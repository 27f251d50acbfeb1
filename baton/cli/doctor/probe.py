"""Asking the system, in ways that cannot take the doctor down.

Whatever may crash or hang runs in a process of its own. For that reason the checks import Baton's
heavier modules only inside the functions that `run_apart` calls.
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
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter

from baton.runtime.errors import one_line

_T = TypeVar("_T")

ROOT = Path("/")
_TIMEOUT_S = 60.0  # Importing torch from a cold network disk takes a good part of this.
_LONGEST_QUOTE = 300


@dataclass(frozen=True, slots=True)
class Broken:
    """A probe that gave no answer."""

    reason: str


def read(file: Path) -> str:
    """Empty when it cannot be read, as much of /sys and /proc cannot in a container."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def nearest_existing(folder: Path) -> Path:
    """Where making `folder` would begin. The doctor tries that, and so leaves nothing behind."""
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def run_program(command: Sequence[str], timeout_s: float, stdin: bytes = b"") -> str | Broken:
    """Gives what it wrote to standard output."""
    # Files, since a pipe would stay open for as long as any child of the program lives.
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
            return Broken(f"it cannot be run: {error.strerror}")
        except subprocess.TimeoutExpired:
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver never ends.
                process.wait(1)
            return Broken(f"it gave no answer in {timeout_s:g} s")
        output.seek(0)
        errors.seek(0)
        text, complaint = output.read(), errors.read()
    if status < 0:
        return Broken(f"it crashed: {signal.strsignal(-status)}")
    if status > 0:
        words = " ".join((text + complaint).split())
        return Broken(words[-_LONGEST_QUOTE:] or f"it ended with status {status}")
    return text


def run_apart(function: Callable[[], _T], timeout_s: float = _TIMEOUT_S) -> _T | Broken:
    """Call `function` in a new Python. Arguments and result travel as JSON, by its annotations."""
    call = partial(function)  # This unwraps one that is a partial already.
    *takes, gives = _adapters(call.func)
    arguments = [kind.dump_python(a, mode="json") for kind, a in zip(takes, call.args, strict=True)]
    question = json.dumps([f"{call.func.__module__}:{call.func.__name__}", arguments])
    with tempfile.TemporaryDirectory(prefix="baton-doctor-") as folder:
        answer = Path(folder, "answer")
        # -P, so that files in the working folder do not pass for libraries.
        command = [sys.executable, "-P", "-c", f"import {__name__} as p; p.answer()", str(answer)]
        outcome = run_program(command, timeout_s, stdin=question.encode())
        if isinstance(outcome, Broken):
            return outcome
        if not answer.exists():
            return Broken("it ended without an answer")
        problem, value = json.loads(answer.read_text())
    result: _T | Broken = Broken(problem) if problem else gives.validate_python(value)
    return result


def answer() -> None:
    """The other end of `run_apart`."""
    try:
        name, arguments = json.load(sys.stdin)
        *takes, gives = _adapters(function := pkgutil.resolve_name(name))
        result = function(*map(TypeAdapter.validate_python, takes, arguments))
        outcome = [None, gives.dump_python(result, mode="json")]
    except Exception as error:
        outcome = [describe(error), None]
    Path(sys.argv[1]).write_text(json.dumps(outcome))
    os._exit(0)  # A library's threads and exit handlers could still hang or crash.


def _adapters(function: Callable[..., object]) -> list[TypeAdapter[Any]]:
    """One for each argument, and then one for the result."""
    return [TypeAdapter(hint) for hint in get_type_hints(function).values()]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)[:_LONGEST_QUOTE]}"
