"""A lease that lets only one of several autoscalers act.

Workers keep it, because autoscalers that call different frontends still see the same workers.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class AutoscalerLease:
    _holder: str = ""
    _expires_ms: float = 0.0

    def claim(self, claimant: str, seconds: float, now_ms: float) -> str:
        """Takes the lease if it is free, or renews it. Returns the current holder."""
        if claimant == self._holder or now_ms >= self._expires_ms:
            self._holder, self._expires_ms = claimant, now_ms + 1000 * seconds
        return self._holder
