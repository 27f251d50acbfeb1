"""A child and the processes that it started, as the operating system sees them."""

import sys
from contextlib import suppress

import psutil

from baton.supervisor.watchdog import Usage

_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
_WANTING = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._processes: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._processes.append(psutil.Process(pid))

    def find_descendants(self) -> None:
        """This reads every process of the machine, so it is not done at each look."""
        if self._processes:
            with suppress(psutil.Error):
                self._processes[1:] = self._processes[0].children(recursive=True)

    def usages(self, with_threads: bool) -> list[Usage]:
        found = []
        for process in self._processes:
            with suppress(psutil.Error), process.oneshot():
                times, switches = process.cpu_times(), sum(process.num_ctx_switches())
                is_stopped = process.status() in _STOPPED
                wants_to_run = with_threads and not is_stopped and _wants_to_run(process)
                cpu_s = times.user + times.system
                found.append(Usage(process.pid, cpu_s, switches, is_stopped, wants_to_run))
        return found

    def kill(self) -> None:
        """All of them, since one that is frozen cannot see that its parent has gone."""
        self.find_descendants()
        for process in self._processes:
            with suppress(psutil.Error):
                process.kill()


def _wants_to_run(process: psutil.Process) -> bool:
    if sys.platform != "linux":  # Elsewhere a thread has no status of its own.
        return False
    for thread in process.threads():
        with suppress(psutil.Error):
            if psutil.Process(thread.id).status() in _WANTING:
                return True
    return False
