"""Counts this frontend's traffic second by second, for the console and `baton status`."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

ACTIVITY_S = 600


@dataclass(slots=True)
class Durations:
    count: int = 0
    sum_ms: float = 0.0
    max_ms: float = 0.0

    def add(self, duration_ms: float, count: int = 1) -> None:
        self.count += count
        self.sum_ms += duration_ms * count
        if duration_ms > self.max_ms:
            self.max_ms = duration_ms

    def merge(self, other: "Durations") -> None:
        self.count += other.count
        self.sum_ms += other.sum_ms
        self.max_ms = max(self.max_ms, other.max_ms)


@dataclass(slots=True)
class Tally:
    """The counts for one second, or the sum of several seconds."""

    second: int
    requests: int = 0  # Requests and errors are counted when they end.
    errors: int = 0
    refusals: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    ttft: Durations = field(default_factory=Durations)
    itl: Durations = field(default_factory=Durations)

    @classmethod
    def of(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls(0)
        for tally in tallies:
            total.requests += tally.requests
            total.errors += tally.errors
            total.refusals += tally.refusals
            total.prompt_tokens += tally.prompt_tokens
            total.cached_tokens += tally.cached_tokens
            total.generated_tokens += tally.generated_tokens
            total.ttft.merge(tally.ttft)
            total.itl.merge(tally.itl)
        return total


class Activity:
    """The tallies of the last ACTIVITY_S seconds. Times must come from a monotonic clock."""

    def __init__(self, now_ms: float) -> None:
        self.first_second = int(now_ms // 1000)
        self._tallies = deque([Tally(0)], maxlen=ACTIVITY_S + 1)

    def at(self, now_ms: float) -> Tally:
        """Returns the current second's tally, for the caller to add to."""
        if (second := int(now_ms // 1000)) != self._tallies[-1].second:
            self._tallies.append(Tally(second))
        return self._tallies[-1]

    def before(self, now_ms: float, num_seconds: int) -> list[Tally]:
        """Returns a tally for each of the last whole seconds, oldest first."""
        known, end = {tally.second: tally for tally in self._tallies}, int(now_ms // 1000)
        return [known.get(second) or Tally(second) for second in range(end - num_seconds, end)]
