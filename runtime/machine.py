"""The cores and memory that this process may use, which a container makes fewer than it sees."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def count_cores() -> int:
    """Physical cores: two threads on one core share its multipliers."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if quota:
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def memory_bytes() -> int:
    limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def _numbers(*files: str) -> list[int]:
    """The numbers in control group files. Empty when they are missing or set no limit."""
    try:
        words = [word for file in files for word in (_CGROUP / file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
