"""What a check reports."""

import re
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "note", "warning", "failure"]

_REFUSAL = re.compile(r"(.*); (?![^(]*\))(.*)", re.DOTALL)  # The last "; " outside parentheses.


@dataclass(frozen=True, slots=True)
class Finding:
    """A failure stops Baton with these settings. A warning slows it, or wastes hardware."""

    level: Level
    check: str
    message: str
    remedy: str | None = None

    def __post_init__(self) -> None:
        if self.level in ("warning", "failure") and not self.remedy:
            raise ValueError(f"no remedy for: {self.message}")


def from_refusal(check: str, error: Exception, otherwise: str) -> Finding:
    """In a worker's own words, which mostly end with their remedy. `otherwise` is for the rest."""
    if parts := _REFUSAL.fullmatch(str(error)):
        return Finding("failure", check, parts[1], parts[2])
    return Finding("failure", check, str(error), otherwise)


def size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:,.2f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:,.1f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
