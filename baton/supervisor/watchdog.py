"""Telling a child that is frozen or hung from one that is only slow. No I/O and no clock.

The limits leave a replacement most of `--failover-timeout` in which to load.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

LOOK_S = 0.5
FROZEN_S = 5.0
HUNG_S = 10.0


@dataclass(frozen=True, slots=True)
class Usage:
    """Of one process: a child, one of its ranks, or its engine's server."""

    pid: int
    cpu_s: float
    num_switches: int  # Of context. They show a run too short for `cpu_s`.
    is_stopped: bool = False
    wants_to_run: bool = False  # A thread of it has a core, or waits for one or for the disk.


@dataclass(slots=True)
class Watchdog:
    loading_idle_s: float  # For how long a child that is starting may do nothing at all.
    is_loading: bool = True
    is_stuck: bool = False  # By its own report.
    _was_heard: bool = False
    _stalled_s: float = 0.0
    _stopped_s: dict[int, float] = field(default_factory=dict)
    _last: dict[int, Usage] = field(default_factory=dict)

    def note_heartbeat(self) -> None:
        self._was_heard = True

    @property
    def is_suspicious(self) -> bool:
        """Whether the next look needs `wants_to_run`, which is costly to find."""
        return self.is_stuck or not self._was_heard

    def look(self, usages: Sequence[Usage], passed_s: float) -> str | None:
        """Why the child must be replaced, if it must."""
        # A late look means that the supervisor was paused too, as when the machine is suspended.
        passed_s = min(passed_s, 2 * LOOK_S)
        last, self._last = self._last, {usage.pid: usage for usage in usages}
        # One that is stopped and woken by turns, as by cpulimit, differs from its last look.
        self._stopped_s = {
            usage.pid: self._stopped_s.get(usage.pid, 0.0) + passed_s
            for usage in usages
            if usage.is_stopped and usage == last.get(usage.pid)
        }
        for pid, stopped_s in self._stopped_s.items():
            if stopped_s >= FROZEN_S:
                return f"pid {pid} has been frozen for {FROZEN_S:g} s"

        cpu_s = sum(usage.cpu_s - last.get(usage.pid, usage).cpu_s for usage in usages)
        is_held_up = any(usage.wants_to_run or usage.is_stopped for usage in usages)
        is_suspicious, self._was_heard = self.is_suspicious, False
        if not is_suspicious or (self.is_loading and (cpu_s or is_held_up)):
            self._stalled_s = 0.0
        elif is_held_up:
            # Waiting for a core or the disk is no hang. Computing may be, and gets twice as long.
            self._stalled_s += min(max(cpu_s, 0.0), passed_s) / 2
        else:
            self._stalled_s += passed_s
        if self._stalled_s < (self.loading_idle_s if self.is_loading else HUNG_S):
            return None
        if self.is_loading:
            return "it has hung while starting"
        return "its engine has hung" if self.is_stuck else "it has hung"

    def note_ready(self) -> None:
        self.is_loading, self._stalled_s = False, 0.0
