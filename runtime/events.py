"""Workers' reports of their caches and load, and the bus that carries them to routers."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.runtime.blocks import BlockName
from baton.runtime.cards import Peer


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0
    waiting: int = 0
    free_blocks: int = 0  # Free, cached and used add up to the pool.
    cached_blocks: int = 0
    used_blocks: int = 0
    quarantined_blocks: int = 0  # Among the used: a read that was given up may still write them.
    steps: int = 0  # Since the worker started, like `preemptions`.
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class Report:
    number: int  # One more than the worker's previous report. A snapshot repeats the last number.
    is_snapshot: bool  # If so, `stored` is the whole cache.
    stored: Sequence[BlockName]
    removed: Sequence[BlockName]
    load: Load


class ReportSource(Protocol):
    """A worker's own reports, for a bus to carry."""

    def snapshot(self) -> Report: ...

    def reports(self) -> AsyncGenerator[Report]:
        """A snapshot, then each report, at least one a second. A slow listener sees gaps."""


class EventBus(Protocol):
    def reports(self, worker: Peer) -> AsyncGenerator[Report]:
        """A snapshot, then every later report in order. Where one was lost, a new snapshot.

        Raises:
            Unavailable: The worker cannot be reached. Asking again starts afresh.
        """
