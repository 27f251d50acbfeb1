"""A run of tokens on its way through the scheduler."""

from dataclasses import dataclass, field
from enum import Enum, auto

from baton.runtime.blocks import BlockName, block_names
from baton.runtime.requests import FinishReason, Request


class State(Enum):
    WAITING = auto()  # Holds no blocks.
    BORROWING = auto()  # Holds blocks that a peer is filling.
    RUNNING = auto()
    DONE = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """Without a `request` it is a loan: it samples nothing, and keeps its blocks when done."""

    tokens: list[int]
    block_size: int
    root: BlockName
    names: list[BlockName]  # One for each whole block of `tokens`.
    request: Request | None = None
    borrows: bool = False  # Whether a peer is to supply the whole blocks that are not here.

    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    num_computed: int = 0  # Tokens whose KV is in `blocks`.
    num_cached: int | None = None  # Tokens found in the cache when it was first admitted.
    # While it waits for another to compute their common prefix: that one, and the prefix's blocks.
    supplier: "tuple[Sequence, int] | None" = None
    finish_reason: FinishReason | None = None
    error: str | None = None

    @property
    def num_due(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_blocks_needed(self) -> int:
        return -(-len(self.tokens) // self.block_size)

    @property
    def num_full_blocks(self) -> int:
        """Those that are computed, and so named."""
        return self.num_computed // self.block_size

    @property
    def reusable_names(self) -> list[BlockName]:
        """A request must compute its last token itself, to get the logits."""
        if self.request is None:
            return self.names
        return self.names[: (len(self.tokens) - 1) // self.block_size]

    def append(self, token: int) -> None:
        assert self.request is not None
        self.tokens.append(token)
        if len(self.tokens) % self.block_size == 0:
            parent = self.names[-1] if self.names else self.root
            self.names += block_names(parent, self.tokens[-self.block_size :], self.block_size)
        if token in self.request.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - len(self.request.prompt) >= self.request.max_tokens:
            self.finish_reason = "length"
