"""Finds the cores and memory that this process may use, within any cgroup limits."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True, slots=True)
class Limit:
    amount: int
    cgroup: int | None = None  # The inode of the control group that sets it, if one does.


def count_cores() -> int:
    return core_limit().amount


def memory_bytes() -> int:
    return memory_limit().amount


def host_memory_bytes() -> int:
    return psutil.virtual_memory().total


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_limit() -> Limit:
    """Counts physical cores, because hyperthreads share their core's arithmetic units."""
    num_allowed = len(allowed_cpus())
    limits = [Limit(min(psutil.cpu_count(logical=False) or num_allowed, num_allowed))]
    for group in _cgroups("cpu"):
        quota = _numbers(group, "cpu.max")
        if quota := quota or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            limits.append(Limit(math.ceil(quota[0] / quota[1]), group.stat().st_ino))
    return min(limits, key=lambda limit: limit.amount)


def memory_limit() -> Limit:
    limits = [Limit(host_memory_bytes())]
    for group in _cgroups("memory"):
        for file in "memory.max", "memory.high", "memory.limit_in_bytes":
            limits += [Limit(amount, group.stat().st_ino) for amount in _numbers(group, file)]
    return min(limits, key=lambda limit: limit.amount)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroups (v1 and v2) and their parents. Any of them can set a limit."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            root, own = _CGROUP / controller if controllers else _CGROUP, Path(path.lstrip("/"))
            yield from (root / each for each in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in control group files. Empty when they are missing or set no limit."""
    try:
        words = [word for file in files for word in (group / file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
