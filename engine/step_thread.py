"""Running steps on a thread of their own, and noticing when that thread is stuck."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NoReturn, Protocol, TypeVar

from baton.runtime.timing import now_ms

# With two looks' delay, these keep the promise of 3 s or five predicted steps.
_LOOK_MS = 200
_LEAST_PATIENCE_MS = 2400
_PATIENCE_STEPS = 4


Step = TypeVar("Step", contravariant=True)
Result = TypeVar("Result", covariant=True)


class Steps(Protocol[Step, Result]):
    @property
    def progress(self) -> int:
        """It advances within a step."""

    def run(self, step: Step, /) -> Result: ...


class StepThread(Generic[Step, Result]):
    def __init__(self, backend: Steps[Step, Result]) -> None:
        self.is_stuck = False
        self.end_ms = 0.0  # Of the last step in progress, as predicted.
        self._backend = backend
        self._thread = ThreadPoolExecutor(1, "engine")
        self._num_steps, self._num_open, self._patience_ms = 0, 0, 0.0

    def run(self, step: Step, predicted_ms: float) -> asyncio.Future[Result]:
        """It is under way at once, or queued behind those that still are."""
        running = asyncio.wrap_future(self._thread.submit(self._backend.run, step))
        running.add_done_callback(self._note_end)
        self._num_open += 1
        self._patience_ms = max(_LEAST_PATIENCE_MS, _PATIENCE_STEPS * predicted_ms)
        self.end_ms = now_ms() + predicted_ms
        return running

    async def watch(self, on_change: Callable[[bool], None]) -> NoReturn:
        """`on_change` is told whether it is stuck: in a step, and for long without progress."""
        still_ms, seen = 0.0, (0, 0)
        while True:
            began_ms = now_ms()
            await asyncio.sleep(_LOOK_MS / 1000)
            before, seen = seen, (self._num_steps, self._backend.progress)
            # A late look means that the whole process was paused, which is no fault of the thread.
            passed_ms = min(now_ms() - began_ms, 2 * _LOOK_MS)
            still_ms = still_ms + passed_ms if self.end_ms and seen == before else 0.0
            if self.is_stuck != (still_ms > 0 and still_ms >= self._patience_ms):
                self.is_stuck = not self.is_stuck
                on_change(self.is_stuck)

    def close(self) -> None:
        """It waits for no step: one may be long, or stuck."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _note_end(self, running: asyncio.Future[Result]) -> None:
        if not running.cancelled():
            running.exception()  # It may go unheard, once an earlier step has ended the engine.
        self._num_steps += 1
        self._num_open -= 1
        self.end_ms = self.end_ms if self._num_open else 0.0
