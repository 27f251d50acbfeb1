"""When a decode worker lets its batch fill, so that a burst's prompts get the cores. No I/O.

Every step reads all the weights, however few streams it has. When a burst queues on a prefill
worker of the same host, its first few streams would spend half of the cores on such steps. So they
step less often until the queue is empty. A stream from before the burst is never held back.
"""

from collections.abc import Callable

from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.runtime.timing import Timing

_LEAST_BURST = 4
# On one worker, the streams would step once in each full step of prompts.
_STEPS_PER_PREFILL_STEP = 3


class BurstPacer:
    def __init__(self, timing: Callable[[], Timing]) -> None:
        self._timing = timing
        self._earlier_streams: set[Sequence] | None = None  # None outside a burst.

    def step_period_ms(self, scheduler: Scheduler) -> float:
        """The least time from the start of the last step to that of the next."""
        if scheduler.num_receiving == 0:
            self._earlier_streams = None
        elif self._earlier_streams is None and scheduler.num_receiving >= _LEAST_BURST:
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
