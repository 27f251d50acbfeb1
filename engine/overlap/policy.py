"""Decides whether to queue a forward pass behind a step. It reads no clock."""

from baton.engine.backend import Step

# A newcomer waits for both steps. That is too high a price for less than 5% of a prompt's step.
_MAX_STEP_IN_GAPS = 20
_STEPS_BETWEEN_SHARING = 16  # Slots change hands only while no step is in flight.
_WEIGHT = 0.1  # Of the latest step in a mean.
_KEPT_PER_STEP = 0.995  # A surcharge fades while nothing is proposed, so that it is measured again.


class OverlapPolicy:
    def __init__(self) -> None:
        self._gap_ms = 0.5  # The host's work for a step. Without overlap, the device waits for it.
        self._surcharge_ms = 0.0  # By how much steps with proposals exceed their predicted time.
        self._num_queued = 0  # Steps in a row that were queued behind another.

    @property
    def proposals_cost_ms(self) -> float:
        """Proposals must gain more than this, since no step can be planned ahead of theirs."""
        return max(self._gap_ms, self._surcharge_ms)

    def may_follow(self, step: Step, predicted_ms: float, has_rivals_for_slots: bool) -> bool:
        self._num_queued = self._num_queued + 1 if step.is_queued else 0
        if has_rivals_for_slots and self._num_queued >= _STEPS_BETWEEN_SHARING:
            return False
        return predicted_ms < _MAX_STEP_IN_GAPS * self._gap_ms or _only_decodes(step)

    def observe(self, step: Step, period_ms: float, waited_ms: float, predicted_ms: float) -> None:
        """`period_ms` runs from the end of the step before, and includes `waited_ms`."""
        self._surcharge_ms *= _KEPT_PER_STEP
        if _only_decodes(step):  # Other steps keep the device busy while they are being launched.
            self._gap_ms += _WEIGHT * (max(period_ms - waited_ms, 0) - self._gap_ms)
        elif any(inputs.proposals for inputs in step.sampling_inputs):
            self._surcharge_ms += _WEIGHT * (period_ms - predicted_ms - self._surcharge_ms)


def _only_decodes(step: Step) -> bool:
    return all(len(chunk.tokens) == 1 for chunk in step.chunks)
