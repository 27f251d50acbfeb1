"""Prints each result as soon as it is known, as text or as a line of JSON."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton.runtime.errors import one_line


@dataclass(slots=True)
class Report:
    model: str
    is_json: bool
    has_failed: bool = False

    def note(self, case: str, text: str, **figures: object) -> None:
        record = {"model": self.model, "case": case, "text": text, **figures}
        print(json.dumps(record) if self.is_json else f"{self.model}, {case}: {text}", flush=True)

    @contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.has_failed = True
            traceback.print_exc()
            self.note(case, f"FAILED with {type(error).__name__}: {one_line(error)}", failed=True)


def verdict(target: str, is_met: bool) -> str:
    return f" (target {target}: {'met' if is_met else 'missed'})"
