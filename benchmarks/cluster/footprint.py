"""What the default cluster costs: time to start, memory, idle CPU, and `baton --help`.

Each figure is the median of three starts.
"""

import statistics
import subprocess
import time

import psutil
from harness.rounds import table
from harness.server_load import output_rate
from harness.servers import BATON, running

IDLE_S = 10


def cpu_s(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (p.cpu_times() for p in processes))


def measure_once() -> dict[str, float]:
    started = time.perf_counter()
    subprocess.run([BATON, "--help"], check=True, capture_output=True)
    help_s = time.perf_counter() - started
    with running([BATON, "serve"], ready_line="curl") as server:
        output_rate(server)
        supervisor = psutil.Process(server.pid)
        processes = [supervisor, *supervisor.children(recursive=True)]
        before = cpu_s(processes)
        time.sleep(IDLE_S)
        return {
            "From the command to the `curl` line, s": server.ready_s,
            "Resident memory after 16 requests, GB": sum(p.memory_info().rss for p in processes)
            / 1e9,
            "Idle CPU, % of a core": 100 * (cpu_s(processes) - before) / IDLE_S,
            "`baton --help`, s": help_s,
        }


def costs(rounds: int) -> str:
    starts = [measure_once() for _ in range(min(rounds, 3))]
    medians = {name: statistics.median(each[name] for each in starts) for name in starts[0]}
    return table(["", "Median"], ([name, f"{value:.2f}"] for name, value in medians.items()))
