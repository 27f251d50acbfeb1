"""Workers' reports of their caches and load, and the bus that carries them to routers."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.runtime.blocks import BlockHash
from baton.runtime.cards import Peer
from baton.runtime.timing import Timing


@dataclass(frozen=True, slots=True)
class PendingPrefill:
    """A prompt that a worker has not finished."""

    request_id: str
    due_ms: float  # From the report. The queue is in this order.
    work_ms: float  # What is left to compute here, after the current step.
    num_tokens: int  # The same with the current step, in tokens.


@dataclass(frozen=True, slots=True)
class Demand:
    """The prompts of all requests that a worker has been given, whoever computed them."""

    prompts: int = 0
    tokens: int = 0  # Those that no cache was expected to have.
    attended: int = 0  # Pairs of such a token and a position that it attends to.
    tail_tokens: int = 0  # Those past a prompt's last whole block, which no handoff brings.

    def plus(self, num_cached: int, num_tokens: int, block_size: int) -> "Demand":
        count = max(1, num_tokens - num_cached)
        return Demand(
            self.prompts + 1,
            self.tokens + count,
            self.attended + count * (2 * num_tokens - count + 1) // 2,
            self.tail_tokens + min(count, (num_tokens - 1) % block_size + 1),
        )


NO_DEMAND = Demand()


@dataclass(frozen=True, slots=True)
class WorkerLoad:
    running: int = 0
    waiting: int = 0
    free_blocks: int = 0  # Free, cached and used add up to the pool.
    cached_blocks: int = 0
    used_blocks: int = 0
    quarantined_blocks: int = 0  # Among the used: a read that was given up may still write them.
    steps: int = 0  # Since the worker started, like `preemptions`.
    preemptions: int = 0
    streams: int = 0  # The requests whose replies it is to write.
    stream_tokens: int = 0  # Their prompts' tokens.
    step_left_ms: float = 0.0
    queue: tuple[PendingPrefill, ...] = ()
    replies: int = 0  # The streams that are past their first token.
    reply_tokens: int = 0  # Their lengths now, with their prompts.
    demand: Demand = NO_DEMAND


@dataclass(frozen=True, slots=True)
class TierReport:
    """The changes to a cache below the pool."""

    name: str
    token_ms: float  # To bring a token's KV back.
    stored: Sequence[BlockHash]
    removed: Sequence[BlockHash]


@dataclass(frozen=True, slots=True)
class Report:
    number: int  # One more than the worker's previous report. A snapshot repeats the last number.
    is_snapshot: bool  # If so, `stored` is the whole cache.
    stored: Sequence[BlockHash]
    removed: Sequence[BlockHash]
    load: WorkerLoad
    timing: Timing
    arrived: Sequence[str] = ()  # The requests that have come since the previous report.
    tiers: Sequence[TierReport] = ()  # Fastest first.


class ReportSource(Protocol):
    """A worker's own reports, for a bus to carry."""

    def snapshot(self) -> Report: ...

    def reports(self) -> AsyncGenerator[Report]:
        """A snapshot, then each report, at least one a second. A slow listener sees gaps."""


class EventBus(Protocol):
    @property
    def is_up(self) -> bool:
        """False while its server is away."""

    def reports(self, worker: Peer) -> AsyncGenerator[Report]:
        """A snapshot, then every later report in order. Where one was lost, a new snapshot.

        Raises:
            Unavailable: The worker cannot be reached. Asking again starts afresh.
        """
