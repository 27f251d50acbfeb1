"""The scheduler's record of one request, or of one prefix that is leased to a peer."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from baton.engine.backend import HiddenStates
from baton.engine.sampling.logits_processor import LogitsProcessor
from baton.runtime.blocks import BlockHash, block_hashes
from baton.runtime.callers import ANYONE, Caller
from baton.runtime.reply_lengths import NO_REPLY, ExpectedReply
from baton.runtime.requests import PRIORITY_MS, FinishReason, Request, Route
from baton.runtime.thinking import BudgetEnforcer

_MAX_FORK_POINTS = 4


class State(Enum):
    WAITING = auto()  # Holds no blocks.
    RECEIVING = auto()  # Holds blocks that a peer or a tier is filling.
    RUNNING = auto()
    SUSPENDED = auto()  # Has lost its slot to another, and keeps its blocks while there is room.
    PAUSED = auto()  # Keeps its blocks for the worker that takes the request over.
    DONE = auto()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """With no `request`, it backs a `KvLease`: it never samples, and keeps its blocks when done."""

    tokens: list[int]
    block_size: int
    root: BlockHash
    hashes: list[BlockHash]  # One for each whole block of `tokens`.
    request: Request | None = None
    fetches_kv: bool = False  # Whether to fetch the missing whole blocks before computing.
    id: str = ""  # The id of the request, or of the request that the lease serves.
    cache_salt: str = ""
    due_ms: float = 0.0  # Prompts are computed in this order.
    own_due_ms: float = 0.0  # The order among its caller's prompts, where any priority counts.
    caller: Caller = ANYONE
    group: str = ""  # See `Route`.
    logits_processor: LogitsProcessor | None = None
    budget_enforcer: BudgetEnforcer | None = None
    priority: int = 0  # When the pool is full, the highest number is preempted first.
    num_expected: int = 0  # Tokens that the router expects this worker not to compute.
    num_expected_cached: int = 0  # Tokens that it expects no worker to compute.
    reply: ExpectedReply = NO_REPLY

    number: int = field(default_factory=count().__next__)  # No other sequence has the same.
    state: State = State.WAITING
    has_begun: bool = False  # Whether any step has included it.
    # An array, so that a step copies it into its block table in one piece.
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    num_computed: int = 0  # Tokens that no step has to compute.
    num_charged: int = 0  # The tokens up to here have been counted against its caller's share.
    turn_start: int = 0  # Its length when it was last given a slot.
    num_filled: int = 0  # While it is receiving, the leading blocks that have their KV.
    # The points at which later prompts are likely to fork, and so where checkpoints go.
    forks: set[int] = field(default_factory=set)
    num_cached: int | None = None  # Tokens that came from a cache. None until admitted.
    # The sequence that is computing a prefix shared with this one, and its length in blocks.
    supplier: "tuple[Sequence, int] | None" = None
    num_proposed: int = 0  # This and the next count what has yet to be reported.
    num_accepted: int = 0
    hidden_states: HiddenStates = field(default_factory=dict)
    finish_reason: FinishReason | None = None
    error: str | None = None

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_blocks_needed(self) -> int:
        return -(-len(self.tokens) // self.block_size)

    @property
    def num_full_blocks(self) -> int:
        """The blocks that are fully computed, and so are in the prefix cache."""
        return self.num_computed // self.block_size

    @property
    def shared_priority(self) -> int:
        """Its priority among other callers' sequences."""
        return max(self.priority, self.caller.min_priority)

    @property
    def is_replying(self) -> bool:
        return self.request is not None and len(self.tokens) > self.request.num_known

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt) if self.request else 0

    @property
    def num_tokens_left(self) -> int:
        assert self.request is not None
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)

    @property
    def reusable_hashes(self) -> list[BlockHash]:
        """The blocks that may come from a cache. A request computes its last token, for logits."""
        if self.request is None:
            return self.hashes
        if self.logits_processor and self.logits_processor.scores_prompt:
            return []
        return self.hashes[: (len(self.tokens) - 1) // self.block_size]

    @property
    def expected_point(self) -> int:
        """Where its fetch should end, in blocks. Without word from a router, that is its end."""
        return min(
            self.num_expected // self.block_size or len(self.hashes), len(self.reusable_hashes)
        )

    def apply_route(self, route: Route, now_ms: float) -> None:
        """Set the priority and due time. A prompt that goes to a prefill worker yields there."""
        self.priority, self.caller, self.group = route.priority, route.caller, route.group
        due_ms = now_ms + (0 if route.prefill else route.yield_ms) - route.is_retry * PRIORITY_MS
        self.due_ms = due_ms + self.shared_priority * PRIORITY_MS
        self.own_due_ms = due_ms + self.priority * PRIORITY_MS
        self.num_expected_cached = route.cached_tokens
        self.num_expected = len(self.tokens) if route.prefill else route.cached_tokens
        if self.request:
            self.reply = self.request.expected_reply(route.reply_tokens)
        self.forks = {each // self.block_size for each in route.fork_points[-_MAX_FORK_POINTS:]}

    def take_guess_counts(self) -> tuple[int, int]:
        counts = self.num_proposed, self.num_accepted
        self.num_proposed = self.num_accepted = 0
        return counts

    def append(self, token: int) -> None:
        assert self.request is not None
        self.tokens.append(token)
        if len(self.tokens) % self.block_size == 0:
            parent = self.hashes[-1] if self.hashes else self.root
            self.hashes += block_hashes(parent, self.tokens[-self.block_size :], self.block_size)
        if token in self.request.stop_token_ids:
            self.finish_reason = "stop"
        elif self.num_tokens_left <= 0:
            self.finish_reason = "length"
