"""What happened to recent requests. No text and no tokens are kept."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from baton.router.plan import RoutingPlan
from baton.runtime.cards import WorkerId
from baton.runtime.requests import PromptReport
from baton.runtime.timing import now_ms

Outcome = Literal["running", "stop", "length", "cancelled", "refused", "error"]
Cause = Literal["lost", "moved"]

HISTORY_LENGTH = 1000


@dataclass(slots=True)
class Handover:
    """A request's change of decode worker."""

    source: WorkerId
    cause: Cause
    at_token: int  # The length of the reply by then.
    # Since the request was received: when the source last gave a token, or was sent the request
    # if no worker had given one, and when the frontend gave the source up.
    idle_from_ms: float
    left_ms: float
    target: WorkerId | None = None
    # Both are known with the target's first token, and only if the reply had begun. Before that
    # there is no stream to pause, and nobody knows how much of the prompt the source computed.
    pause_ms: float | None = None
    recomputed_tokens: int | None = None


@dataclass(slots=True)
class Record:
    id: str
    model: str = ""  # Empty until it has been found.
    received_at: float = field(default_factory=time.time)
    version: str | None = None  # Of the model, once the request has been rendered for one.
    received_ms: float = field(default_factory=now_ms)
    trace_id: str | None = None  # Of a trace that is being recorded.
    outcome: Outcome = "running"
    error: str | None = None
    attempts: int = 0
    plan: RoutingPlan | None = None  # That of the first token, as are `prompt` and `routed_ms`.
    embed_worker: WorkerId | None = None  # The latest. Such a request has no plan.
    handovers: list[Handover] = field(default_factory=list)
    prompt: PromptReport = field(default_factory=PromptReport)
    prompt_tokens: int = 0
    generated_tokens: int = 0
    # Each since the request was received.
    tokenized_ms: float = 0.0
    routed_ms: float | None = None
    first_token_ms: float | None = None
    total_ms: float | None = None
    pending_ms: tuple[tuple[float, float | None], ...] = ()  # Each wait for a first worker.

    @contextmanager
    def awaiting_worker(self) -> Iterator[None]:
        """Keeps a new request's wait for a worker out of its time for tokenizing and routing."""
        earlier, start_ms = self.pending_ms, self.elapsed_ms()
        self.pending_ms = *earlier, (start_ms, None)
        try:
            yield
        finally:
            self.pending_ms = *earlier, (start_ms, self.elapsed_ms())

    @property
    def decode_worker(self) -> WorkerId | None:
        """The latest. An embed worker stands in for it."""
        first = self.plan.chosen.decode if self.plan else self.embed_worker
        return next((each.target for each in reversed(self.handovers) if each.target), first)

    @property
    def prefill_worker(self) -> WorkerId | None:
        """A decode worker skips the planned borrow if the blocks have reached its cache since."""
        has_borrowed = self.prompt.transferred_tokens or self.prompt.fallback
        if self.plan and (self.first_token_ms is None or has_borrowed):
            return self.plan.chosen.prefill
        return None

    @property
    def tokens(self) -> dict[str, int]:
        return {
            "prompt": self.prompt_tokens,
            "cached": self.prompt.cached_tokens,
            "transferred": self.prompt.transferred_tokens,
            "generated": self.generated_tokens,
        }

    def elapsed_ms(self) -> float:
        return now_ms() - self.received_ms


class History:
    def __init__(self) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()

    def add(self, record: Record) -> None:
        self._records[record.id] = record
        if len(self._records) > HISTORY_LENGTH:
            self._records.popitem(last=False)

    def get(self, request_id: str) -> Record | None:
        return self._records.get(request_id)

    def latest(self, count: int) -> list[Record]:
        """Newest first."""
        return list(islice(reversed(self._records.values()), count))
