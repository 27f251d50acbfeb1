"""Slows decode steps during a burst of prompts, so that a prefill worker gets the cores.

A decode step reads all the weights however small its batch is. When a burst queues on a prefill
worker of the same host, its first few streams would spend half the cores on nearly empty steps. So
they step less often until the queue is empty. Streams from before the burst are never slowed.
"""

from collections.abc import Callable

from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.runtime.timing import Timing

_MIN_BURST_SIZE = 4
# Paced streams still step this many times as often as they would beside prefill on one worker.
_STEPS_PER_PREFILL_STEP = 3


class BurstPacer:
    def __init__(self, timing: Callable[[], Timing]) -> None:
        self._timing = timing
        self._earlier_streams: set[Sequence] | None = None  # None outside a burst.

    def step_period_ms(self, scheduler: Scheduler) -> float:
        """The minimum time from the start of one step to the start of the next, or 0."""
        if scheduler.num_receiving == 0:
            self._earlier_streams = None
        elif self._earlier_streams is None and scheduler.num_receiving >= _MIN_BURST_SIZE:
            self._earlier_streams = {each for each in scheduler.sequences() if each.is_replying}
        if self._earlier_streams is None:
            return 0.0
        for sequence in scheduler.sequences():
            if sequence in self._earlier_streams or _has_prompt_to_compute(sequence):
                return 0.0
        timing = self._timing()
        return timing.prefill_ms(0, timing.step_tokens) / _STEPS_PER_PREFILL_STEP


def _has_prompt_to_compute(sequence: Sequence) -> bool:
    if sequence.state is State.WAITING:
        return not sequence.fetches_kv
    return sequence.state is State.RUNNING and not sequence.is_replying
