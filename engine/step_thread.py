"""Runs steps on a thread of their own, and detects when that thread is stuck."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NoReturn, Protocol, TypeVar

from baton.runtime.timing import now_ms

# A hang must be reported within 3 s or five predicted steps. These leave room for two checks.
_CHECK_INTERVAL_MS = 200
_MIN_TIMEOUT_MS = 2400
_TIMEOUT_IN_STEPS = 4


Step = TypeVar("Step", contravariant=True)
Result = TypeVar("Result", covariant=True)


class StepRunner(Protocol[Step, Result]):
    @property
    def progress(self) -> int:
        """A counter that rises during a step, unless the step hangs."""

    def run(self, step: Step, /) -> Result: ...


class StepThread(Generic[Step, Result]):
    def __init__(self, backend: StepRunner[Step, Result]) -> None:
        self.is_stuck = False
        self.end_ms = 0.0  # When the last step in flight is predicted to end. 0 while idle.
        self.backend = backend
        self._thread = ThreadPoolExecutor(1, "engine")
        self._num_steps, self._num_in_flight, self._timeout_ms = 0, 0, 0.0

    def run(self, step: Step, predicted_ms: float) -> asyncio.Future[Result]:
        """Start a step, or queue it behind those that are still running."""
        running = asyncio.wrap_future(self._thread.submit(self.backend.run, step))
        running.add_done_callback(self._note_end)
        self._num_in_flight += 1
        self._timeout_ms = max(_MIN_TIMEOUT_MS, _TIMEOUT_IN_STEPS * predicted_ms)
        self.end_ms = now_ms() + predicted_ms
        return running

    async def watch(self, on_change: Callable[[bool], None]) -> NoReturn:
        """Call `on_change(True)` when a step stops making progress, and False when it resumes."""
        stalled_ms, seen = 0.0, (0, 0)
        while True:
            began_ms = now_ms()
            await asyncio.sleep(_CHECK_INTERVAL_MS / 1000)
            before, seen = seen, (self._num_steps, self.backend.progress)
            # A late check means that the whole process was paused. That time does not count.
            passed_ms = min(now_ms() - began_ms, 2 * _CHECK_INTERVAL_MS)
            stalled_ms = stalled_ms + passed_ms if self.end_ms and seen == before else 0.0
            if self.is_stuck != (stalled_ms > 0 and stalled_ms >= self._timeout_ms):
                self.is_stuck = not self.is_stuck
                on_change(self.is_stuck)

    def close(self) -> None:
        """Shut down without waiting for the current step, which may be long or stuck."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _note_end(self, running: asyncio.Future[Result]) -> None:
        if not running.cancelled():
            # Retrieve the error, since nobody awaits it if the engine has stopped.
            running.exception()
        self._num_steps += 1
        self._num_in_flight -= 1
        self.end_ms = self.end_ms if self._num_in_flight else 0.0
