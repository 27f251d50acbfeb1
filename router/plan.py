"""The router's input (`RoutingRequest`) and its output (`RoutingPlan`)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from msgspec.msgpack import encode
from xxhash import xxh3_128_digest

from baton.runtime.blocks import BlockHash
from baton.runtime.callers import Caller
from baton.runtime.cards import Fingerprint, Peer, Role, WorkerId
from baton.runtime.reply_lengths import DEFAULT_REPLY_TOKENS, ExpectedReply
from baton.runtime.requests import Route

MAX_ROSTERS = 256  # A cache of them starts again at this size.


class Roster(dict[WorkerId, Role]):
    """The workers that a plan may use, with their roles. It must not change once it is used.

    A router prepares its pools once for each roster, so a caller should keep passing the same one.
    """

    @cached_property
    def digest(self) -> bytes:
        return xxh3_128_digest(encode(self))


class Share(NamedTuple):
    """How a request's caller stands among the others."""

    key: str = ""
    fraction: float = 1.0  # What the caller would get of the workers if every caller wanted more.
    is_under_share: bool = False  # Others have asked for so much more that it is not refused.
    takes_slot: bool = False  # On a full worker, another sequence would make way for it.
    num_held: float = 0.0  # The requests ahead of it in the frontend, for each decode worker.
    is_bulk: bool = False  # Its caller has more requests open than there are decode workers.
    is_frontend_full: bool = False  # Holding it would use up connections that others need.


ALONE = Share()


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    request_id: str
    num_tokens: int
    max_tokens: int
    # Block hashes are seeded with a fingerprint, and during an upgrade a model has several.
    block_hashes: Mapping[Fingerprint, Sequence[BlockHash]]
    workers: Mapping[WorkerId, Role]  # Those that the frontend sees as ready. See `Roster`.
    priority: int = 0
    may_be_refused: bool = False  # Whether admission control applies.
    fork_points: Sequence[int] = ()  # See `Route`.
    share: Share = ALONE
    min_tokens: int = 0  # See `Request.min_length`.

    def num_output(self, typical_tokens: int) -> int:
        """At least 1, as even a request for no tokens takes a step."""
        return max(1, ExpectedReply(typical_tokens, self.min_tokens, self.max_tokens).num_tokens)

    @property
    def roster(self) -> Roster:
        return self.workers if isinstance(self.workers, Roster) else Roster(self.workers)

    def with_share(self, share: Share, caller: Caller, is_retry: bool) -> "RoutingRequest":
        """Among other callers, a priority counts only as far as the key allows."""
        is_alone = share.fraction == 1
        priority = self.priority if is_alone else max(self.priority, caller.min_priority)
        return replace(self, share=share, priority=priority - is_retry)


class Candidate(NamedTuple):
    """One way to serve a request. Its load figures are those of the worker that would prefill."""

    decode: WorkerId
    prefill: WorkerId | None  # None if the decode worker computes the prompt itself.
    prefix_holder: WorkerId | None  # A peer whose cached prefix is fetched first.
    cached_tokens: int  # Prompt tokens that are cached there, in flight, or can be fetched.
    queued_tokens: int  # Tokens of other prompts that the worker has yet to compute.
    active_tokens: int  # Prompt tokens of the requests that the worker is decoding.
    requests: int
    compute_ms: float  # The prefill time alone, without any waiting.
    ttft_ms: float
    delay_ms: float  # The delay that this plan adds to other requests, weighted by the policy.
    cost: float  # What the mode minimizes: milliseconds for `latency`, or else the mode's score.


@dataclass(frozen=True, slots=True)
class RoutingPlan:
    chosen: Candidate
    yield_ms: float  # For this long, prompts that arrive later may overtake it in the queue.
    candidates: Sequence[Candidate]
    reply_tokens: int = DEFAULT_REPLY_TOKENS  # See `Route`.

    def route(self, find: Callable[[WorkerId], Peer | None], request: RoutingRequest) -> Route:
        """Resolve worker ids to addresses. A worker that `find` no longer knows is left out."""
        prefill, holder = self.chosen.prefill, self.chosen.prefix_holder
        return Route(
            prefill=find(prefill) if prefill else None,
            prefix_holder=find(holder) if holder else None,
            cached_tokens=self.chosen.cached_tokens,
            yield_ms=self.yield_ms,
            priority=request.priority,
            fork_points=request.fork_points,
            reply_tokens=self.reply_tokens,
        )
