"""A finding is one line of the doctor's report."""

import re
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "note", "warning", "failure"]

# Splits at the last "; " outside parentheses.
_PROBLEM_AND_REMEDY = re.compile(r"(.*); (?![^(]*\))(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Finding:
    """A failure would stop Baton from starting. With a warning it is slow or at risk."""

    level: Level
    check: str
    message: str
    remedy: str | None = None

    def __post_init__(self) -> None:
        if self.level in ("warning", "failure") and not self.remedy:
            raise ValueError(f"no remedy for: {self.message}")


def failure_from_error(check: str, error: Exception, default_remedy: str) -> Finding:
    """Splits an error of the form "problem; remedy". Other errors get `default_remedy`."""
    if parts := _PROBLEM_AND_REMEDY.fullmatch(str(error)):
        return Finding("failure", check, parts[1], parts[2])
    return Finding("failure", check, str(error), default_remedy)


def format_size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:,.2f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:,.1f} MB"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
