"""What the router is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton.runtime.blocks import BlockHash
from baton.runtime.cards import Fingerprint, Peer, Role, WorkerId
from baton.runtime.requests import Route


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    request_id: str
    num_tokens: int
    max_tokens: int
    # Names are rooted in a fingerprint, and a model's workers differ in theirs during an upgrade.
    names: Mapping[Fingerprint, Sequence[BlockHash]]
    workers: Mapping[WorkerId, Role]  # Those of its model that its frontend finds ready.
    priority: int = 0
    may_be_refused: bool = False


class Candidate(NamedTuple):
    """One way to serve a prompt. The counts are those of the worker that would compute it."""

    decode: WorkerId
    prefill: WorkerId | None  # None: the decode worker computes the prompt itself.
    prefix_holder: WorkerId | None  # Whose cached prefix is fetched first.
    cached_tokens: int  # Those that need no computing: here, on their way, or to be fetched.
    queued_tokens: int  # Those of other prompts that it has yet to compute.
    active_tokens: int  # Those of the prompts whose replies it is writing.
    requests: int
    compute_ms: float
    ttft_ms: float
    delay_ms: float  # What it adds to other prompts and to replies, weighted by the policy.
    cost: float  # What the mode compares.


@dataclass(frozen=True, slots=True)
class RoutingPlan:
    chosen: Candidate
    yield_ms: float  # For how long prompts that arrive later may pass it in the queue.
    candidates: Sequence[Candidate]

    def route(self, find: Callable[[WorkerId], Peer | None], priority: int = 0) -> Route:
        """`find` gives None for a worker that has left since, whose part is then done without."""
        prefill, holder = self.chosen.prefill, self.chosen.prefix_holder
        return Route(
            prefill=find(prefill) if prefill else None,
            prefix_holder=find(holder) if holder else None,
            cached_tokens=self.chosen.cached_tokens,
            yield_ms=self.yield_ms,
            priority=priority,
        )
