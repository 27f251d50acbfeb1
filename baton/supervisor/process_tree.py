"""Samples and kills a child process together with its descendants."""

import sys
from contextlib import suppress

import psutil

from baton.supervisor.watchdog import ProcessSample

_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
_RUNNABLE = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._processes: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._processes.append(psutil.Process(pid))

    def find_descendants(self) -> None:
        """This scans every process on the machine, so it is not done at each check."""
        if self._processes:
            with suppress(psutil.Error):
                self._processes[1:] = self._processes[0].children(recursive=True)

    def samples(self, with_threads: bool) -> list[ProcessSample]:
        found = []
        for process in self._processes:
            with suppress(psutil.Error), process.oneshot():
                times, switches = process.cpu_times(), sum(process.num_ctx_switches())
                is_stopped = process.status() in _STOPPED
                is_runnable = with_threads and not is_stopped and _is_runnable(process)
                cpu_s = times.user + times.system
                found.append(ProcessSample(process.pid, cpu_s, switches, is_stopped, is_runnable))
        return found

    def kill(self) -> None:
        """Kills every process, because a frozen one cannot notice that its parent has died."""
        self.find_descendants()
        for process in self._processes:
            with suppress(psutil.Error):
                process.kill()


def _is_runnable(process: psutil.Process) -> bool:
    if sys.platform != "linux":  # Elsewhere a thread has no status of its own.
        return False
    for thread in process.threads():
        with suppress(psutil.Error):
            if psutil.Process(thread.id).status() in _RUNNABLE:
                return True
    return False
