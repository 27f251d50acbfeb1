"""Lets one of several autoscalers act. A worker keeps it, since all frontends share those."""

from dataclasses import dataclass


@dataclass(slots=True)
class AutoscalerLease:
    _holder: str = ""
    _ends_ms: float = 0.0

    def claim(self, claimant: str, seconds: float, now_ms: float) -> str:
        """Returns who has it now."""
        if claimant == self._holder or now_ms >= self._ends_ms:
            self._holder, self._ends_ms = claimant, now_ms + 1000 * seconds
        return self._holder
