"""Runs the `baton` command as real processes."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from pydantic import TypeAdapter

from baton.runtime.cards import WorkerCard
from baton.supervisor.channel import STOP_SIGNAL
from support.waiting import wait_for

BATON = Path(sys.executable).with_name("baton")


class Process:
    def __init__(self, popen, log_file):
        self.popen, self.pid, self._log_file = popen, popen.pid, log_file

    @property
    def log(self):
        return self._log_file.read_text()

    def await_log(self, pattern, patience_s=120):
        def found():
            alive = self.popen.poll() is None
            match = re.search(pattern, self.log)
            assert match or alive, f"it ended with:\n{self.log}"
            return match

        return wait_for(found, patience_s)

    def card(self, discovery_dir):
        """Waits until this worker has registered, and returns its card."""
        worker_id = self.await_log(r"(w-\w+) serves")[1]
        record = json.loads((discovery_dir / f"{worker_id}.worker.json").read_text())
        return TypeAdapter(WorkerCard).validate_python(record["worker"])


@contextmanager
def started(*arguments, program=BATON, **options):
    """Runs a command within the block. Its log is printed at the end, for a failure to show."""
    with tempfile.NamedTemporaryFile() as log:
        command = [program, *map(str, arguments)]
        popen = subprocess.Popen(command, stdout=log, stderr=log, **options)
        process = Process(popen, Path(log.name))
        try:
            yield process
        finally:
            if popen.poll() is None:
                psutil.Process(popen.pid).resume()
                popen.send_signal(STOP_SIGNAL)
                with suppress(subprocess.TimeoutExpired):
                    popen.wait(15)
                popen.kill()
            popen.wait()
            print(process.log)


@contextmanager
def serving(*arguments, **options):
    """Runs `baton serve` until it is ready. Yields the process and an HTTP client."""
    with started("serve", *arguments, "--port", 0, **options) as process:
        url = process.await_log(r"curl (http://[^/]+)", patience_s=280)[1]
        with httpx.Client(base_url=url, timeout=120) as http:
            yield process, http


def refusal(*arguments, program=BATON, **options):
    """Run a command that must fail with one line, and return that line."""
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert result.returncode == 1, result
    (line,) = result.stderr.splitlines()
    return line


def workers(http):
    return http.get("/admin/cluster").json()["workers"]


def await_rest(http):
    """Waits until no ready worker has a request or a KV block in use."""

    def is_clean(worker):
        return worker["blocks"]["in_use"] == worker["running"] == worker["waiting"] == 0

    wait_for(
        lambda: all(is_clean(worker) for worker in workers(http) if worker["state"] == "ready")
    )
