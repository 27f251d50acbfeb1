"""Refuses most of a flood before it is tokenized or planned, which would saturate the frontend.

The router still decides who is served. A caller whose requests it keeps refusing gets that same
answer from here, but for enough of them to fill any room that appears. This reads no clock.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from math import exp

from baton.runtime.errors import Overloaded

_MEMORY_MS, _FORGOTTEN_MS = 1000, 5000
# Of what a caller sent in about the last second, the router sees so many, and so many more for each
# that it admitted.
_ALWAYS_JUDGED, _JUDGED_PER_ADMISSION = 30, 2.5


@dataclass(slots=True)
class _Recent:
    counted_ms: float
    refused_ms: float = 0.0
    message: str = ""
    retry_after_s: int = 1
    num_refused: int = 0  # Since the source was last forgotten.
    num_offered: float = 0.0
    num_admitted: float = 0.0
    credit: float = 0.0  # It spreads the judged requests evenly.


class Shedding:
    """A `source` is one caller of one model."""

    def __init__(self) -> None:
        self._refused: dict[Hashable, _Recent] = {}  # In the order of their latest refusals.

    def check(self, source: Hashable, now_ms: float) -> None:
        """Raise `Overloaded` unless the router is to judge this request."""
        if not (recent := self._refused.get(source)):
            return
        if now_ms - recent.refused_ms > _FORGOTTEN_MS:
            del self._refused[source]
            return
        kept, recent.counted_ms = exp((recent.counted_ms - now_ms) / _MEMORY_MS), now_ms
        recent.num_offered = kept * recent.num_offered + 1
        recent.num_admitted *= kept
        # A few refusals are no flood, and a burst's admissions are counted only after it arrives.
        if recent.num_refused < _ALWAYS_JUDGED:
            return
        num_judged = _ALWAYS_JUDGED + _JUDGED_PER_ADMISSION * recent.num_admitted
        recent.credit += min(num_judged / recent.num_offered, 1)
        if recent.credit < 1:
            raise Overloaded(recent.message, recent.retry_after_s)
        recent.credit -= 1

    def note_admission(self, source: Hashable) -> None:
        if recent := self._refused.get(source):
            recent.num_admitted += 1

    def note_refusal(self, source: Hashable, error: Overloaded, now_ms: float) -> None:
        recent = self._refused.pop(source, _Recent(now_ms))
        self._refused[source] = recent
        recent.refused_ms, recent.message = now_ms, str(error)
        recent.retry_after_s, recent.num_refused = error.retry_after_s, recent.num_refused + 1
        while (oldest := next(iter(self._refused.items())))[1].refused_ms < now_ms - _FORGOTTEN_MS:
            del self._refused[oldest[0]]
