"""One worker as a router sees it: its last report, plus what this router has sent it since.

Reports cover every frontend's requests, so routers agree without talking to each other, and one
that dies leaves nothing behind. But reports lag, and alone would send a burst to a single worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from baton.runtime.blocks import BlockHash, count_shared, is_worth_awaiting
from baton.runtime.cards import WorkerCard, WorkerId
from baton.runtime.events.reports import Report

_PATIENCE_MS = 2000  # A request that a worker has not reported by then was never sent.


@dataclass(slots=True)
class InFlightPrefill:
    """A prompt sent to a worker, until the worker has all of its blocks."""

    names: Sequence[BlockHash]
    booked_ms: float
    due_ms: float
    work_ms: float
    num_tokens: int  # To compute here.
    stream_tokens: int  # 0 on a prefill worker.
    lands_ms: float | None = None  # When its blocks are expected, if a prefill worker makes them.
    is_reported: bool = False
    # A decode worker that lacks room holds a prompt back, so its prefill worker cannot report it.
    at_prefill: "InFlightPrefill | None" = None
    held_back_ms: float = -inf


class WorkerView:
    def __init__(self, card: WorkerCard, snapshot: Report, now_ms: float) -> None:
        self.card = card
        self.fingerprint, self.max_model_len = (
            card.model.fingerprint.digest(),
            card.model.max_model_len,
        )
        self.partners: set[WorkerId] = set()  # Those that it can exchange blocks with.
        self.bookings: dict[str, InFlightPrefill] = {}
        self.apply(snapshot, now_ms)

    def apply(self, report: Report, now_ms: float) -> None:
        load = report.load
        self.timing = report.timing
        self.tier_token_ms = {tier.name: tier.token_ms for tier in report.tiers}
        self.step_end_ms = now_ms + load.step_left_ms
        self.requests = load.running + load.waiting
        self.streams, self.stream_tokens = load.streams, load.stream_tokens
        self.queued_tokens = sum(job.num_tokens for job in load.queue)
        # Each with its due time and its work.
        self.queue = [(now_ms + job.due_ms, job.work_ms) for job in load.queue if job.work_ms]
        self.idle_at_ms = self.step_end_ms + sum(work_ms for _, work_ms in self.queue)

        arrived, queued = set(report.arrived), {job.request_id for job in load.queue}
        for request_id, booking in list(self.bookings.items()):
            if request_id in queued:
                booking.is_reported = True
                if booking.at_prefill:
                    booking.at_prefill.held_back_ms = now_ms
            elif (
                booking.is_reported
                or request_id in arrived
                or now_ms - max(booking.booked_ms, booking.held_back_ms) > _PATIENCE_MS
            ):
                del self.bookings[request_id]
            else:
                self._count(booking)

    def track(self, request_id: str, booking: InFlightPrefill) -> None:
        self.bookings[request_id] = booking
        self._count(booking)

    def coming(self, names: Sequence[BlockHash], depth: int) -> tuple[int, InFlightPrefill | None]:
        """How far past `depth` the prompts in hand will take these names, and which one will."""
        supplier = None
        for booking in self.bookings.values():
            theirs = booking.names
            if depth < len(names) and depth < len(theirs) and theirs[depth] == names[depth]:
                shared = count_shared(names, theirs)
                if booking.lands_ms is None or is_worth_awaiting(depth, shared, len(theirs)):
                    depth, supplier = shared, booking
        return depth, supplier

    def _count(self, booking: InFlightPrefill) -> None:
        self.requests += 1
        self.streams += booking.stream_tokens > 0
        self.stream_tokens += booking.stream_tokens
        self.queued_tokens += booking.num_tokens
        self.queue.append((booking.due_ms, booking.work_ms))
        self.idle_at_ms = max(self.idle_at_ms, booking.booked_ms) + booking.work_ms
