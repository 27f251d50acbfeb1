"""Tells a frozen or hung child from one that is only slow. It does no I/O and reads no clock.

A child is replaced after 5 s if any of its processes is stopped, as by SIGSTOP. It is replaced
after 10 s if its event loop sends no heartbeats or its engine is `stuck`, or after 20 s if it keeps
computing. While it loads, it may do nothing at all for --rank-timeout plus 10 s.

Time spent waiting for a core or the disk does not count, so a loaded machine replaces nothing.
Neither does Ctrl-Z, or suspending the machine. The limits are short enough to leave a replacement
most of --failover-timeout for loading.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

CHECK_INTERVAL_S = 0.5
FROZEN_S = 5.0
HUNG_S = 10.0


@dataclass(frozen=True, slots=True)
class ProcessSample:
    """A sample of one process: the child, one of its ranks, or its engine's server."""

    pid: int
    cpu_s: float
    num_switches: int  # Context switches, which reveal runs too short to change `cpu_s`.
    is_stopped: bool = False
    is_runnable: bool = False  # One of its threads is running, or waits for a core or the disk.


@dataclass(slots=True)
class Watchdog:
    loading_idle_s: float  # How long a child may do nothing at all while it starts.
    is_loading: bool = True
    is_stuck: bool = False  # The child reported that its engine is stuck.
    _has_heartbeat: bool = False
    _stalled_s: float = 0.0
    _stopped_s: dict[int, float] = field(default_factory=dict)
    _last: dict[int, ProcessSample] = field(default_factory=dict)

    def note_heartbeat(self) -> None:
        self._has_heartbeat = True

    @property
    def is_suspicious(self) -> bool:
        """Whether the next check needs `is_runnable`, which is costly to sample."""
        return self.is_stuck or not self._has_heartbeat

    def check(self, samples: Sequence[ProcessSample], elapsed_s: float) -> str | None:
        """Returns the reason to replace the child, or None if it is healthy."""
        # A late check means that the supervisor was paused too, as when the machine is suspended.
        elapsed_s = min(elapsed_s, 2 * CHECK_INTERVAL_S)
        last, self._last = self._last, {sample.pid: sample for sample in samples}
        # A throttled process (by cpulimit, say) is stopped too, but its samples keep changing.
        self._stopped_s = {
            sample.pid: self._stopped_s.get(sample.pid, 0.0) + elapsed_s
            for sample in samples
            if sample.is_stopped and sample == last.get(sample.pid)
        }
        for pid, stopped_s in self._stopped_s.items():
            if stopped_s >= FROZEN_S:
                return f"pid {pid} has been frozen for {FROZEN_S:g} s"

        cpu_s = sum(sample.cpu_s - last.get(sample.pid, sample).cpu_s for sample in samples)
        is_busy = any(sample.is_runnable or sample.is_stopped for sample in samples)
        is_suspicious, self._has_heartbeat = self.is_suspicious, False
        if not is_suspicious or (self.is_loading and (cpu_s or is_busy)):
            self._stalled_s = 0.0
        elif is_busy:
            # Waiting for a core or the disk is not a hang. Computing may be, and counts half.
            self._stalled_s += min(max(cpu_s, 0.0), elapsed_s) / 2
        else:
            self._stalled_s += elapsed_s
        if self._stalled_s < (self.loading_idle_s if self.is_loading else HUNG_S):
            return None
        if self.is_loading:
            return "it has hung while starting"
        return "its engine has hung" if self.is_stuck else "it has hung"

    def note_ready(self) -> None:
        self.is_loading, self._stalled_s = False, 0.0
