"""Divides a host's cores among its workers.

All workers map one shared table, in which each writes the time until which it counts as busy. The
cores are divided evenly among the busy ones, so a worker has them all while the others are idle.
The native kernels apply the same rule after every task, in `csrc/core_share.h`.
"""

import time
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

_LEASE_NS = 1_000_000_000  # Long, because a model on PyTorch renews it only between layers.
_STALE_NS = 2_000_000_000  # A deadline further off than this predates a reboot.


@dataclass(frozen=True, slots=True)
class CoreShare:
    busy_until_ns: NDArray[np.int64]  # For each slot, on CLOCK_MONOTONIC.
    is_prefilling: NDArray[np.int64]  # For each slot: whether its last step sampled no token.
    slot: int
    num_cores: int
    min_threads: int
    max_threads: int

    @classmethod
    def of(cls, threads: Self | int) -> Self:
        """Turn a number into a fixed share of that many threads."""
        if isinstance(threads, int):
            return cls(np.zeros(1, np.int64), np.zeros(1, np.int64), 0, threads, threads, threads)
        return threads

    def claim(self) -> int:
        """Marks this worker as busy, and returns the number of threads that it may use now."""
        self.busy_until_ns[self.slot] = _now_ns() + _LEASE_NS
        is_busy = self._busy_neighbours()
        index, num_busy = int(is_busy[: self.slot].sum()), int(is_busy.sum()) + 1
        share = self.num_cores * (index + 1) // num_busy - self.num_cores * index // num_busy
        return min(max(share, self.min_threads), self.max_threads)

    def release(self) -> None:
        self.busy_until_ns[self.slot] = 0

    def note_step(self, is_prefill: bool) -> None:
        self.is_prefilling[self.slot] = is_prefill

    def has_prefilling_neighbour(self) -> bool:
        return bool(self.is_prefilling[self._busy_neighbours()].any())

    def _busy_neighbours(self) -> NDArray[np.bool_]:
        left_ns = self.busy_until_ns - _now_ns()
        left_ns[self.slot] = 0
        return (left_ns > 0) & (left_ns <= _STALE_NS)


def _now_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)
