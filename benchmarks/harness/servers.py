"""Starting the servers that the benchmarks measure."""

import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

BATON = str(Path(sys.executable).with_name("baton"))
_READY_TIMEOUT_S = 600


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    pid: int
    ready_s: float


@contextmanager
def running(command: Sequence[str], ready_line: str | None = None) -> Iterator[Server]:
    """Adds `--port`. Ready is when `/health` is 200, and any `ready_line` has been printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            output = ""
            while not ((ready_line or "") in output and _is_healthy(url)):
                time.sleep(0.05)
                ended = process.poll() is not None
                output = Path(log.name).read_text(errors="replace")
                if ended or time.perf_counter() - started > _READY_TIMEOUT_S:
                    sys.exit(f"{command[0]} did not start:\n{output}")
            yield Server(url, process.pid, time.perf_counter() - started)
        finally:
            process.terminate()


def processor() -> str:
    with suppress(OSError, KeyError):
        fields = re.findall(
            r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M
        )
        if found := dict(fields):
            return f"{found['model name']} (family {found['cpu family']}, model {found['model']})"
    return platform.processor() or platform.machine()


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
