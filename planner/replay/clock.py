"""A small discrete-event simulator: a virtual clock, and generator processes that wait on it."""

import heapq
from collections.abc import Callable, Generator
from itertools import count

# A process waits by yielding a function, which is then called with a callback that resumes it.
Wait = Callable[[Callable[[], None]], None]
Process = Generator[Wait]


class VirtualClock:
    def __init__(self) -> None:
        self.now_ms = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time_ms: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_ms, next(self._order), action))

    def until(self, time_ms: float) -> Wait:
        return lambda resume: self.at(time_ms, resume)

    def start(self, process: Process) -> None:
        def resume() -> None:
            if wait := next(process, None):
                wait(resume)

        resume()

    def run(self) -> None:
        while self._events:
            self.now_ms, _, action = heapq.heappop(self._events)
            action()
