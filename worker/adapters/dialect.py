"""What an adapter needs of one kind of server."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.runtime.cards import Capability, Handoff
from baton.runtime.errors import EngineError
from baton.runtime.model_files.locate import ModelFiles
from baton.runtime.model_files.text_files import TextFiles
from baton.runtime.requests import FinishReason, Request, Score
from baton.runtime.settings.kv_cache import KvEventsConfig


class ContextFull(EngineError):
    """The server has ended all of its requests, since they outgrew the context that they share."""


@dataclass(frozen=True, slots=True)
class Expected:
    """The model as the worker's own flags give it."""

    source: str
    names: tuple[str, ...]
    files: ModelFiles
    text_files: TextFiles


@dataclass(frozen=True, slots=True)
class Facts:
    """The server's word on itself."""

    weights: str  # As nearly as it tells them from others.
    kv_dtype: str
    max_model_len: int
    max_num_seqs: int
    vocab_size: int
    block_size: int
    num_blocks: int
    handoff: Handoff
    capabilities: tuple[Capability, ...]
    kv_events: KvEventsConfig | None = None
    shared_tokens: int | None = None  # If its requests hold more than this in all, it fails them.


class Gauges(NamedTuple):
    """They count its other clients' requests too."""

    running: int = 0
    waiting: int = 0
    used_share: float | None = None  # Of its KV.
    steps: int = 0
    preemptions: int = 0


class Chunk(NamedTuple):
    tokens: Sequence[int]
    finish_reason: FinishReason | None = None
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()
    cached_tokens: int | None = None


class Dialect(Protocol):
    """Its calls raise as `Server`'s do."""

    @property
    def facts(self) -> Facts: ...

    async def tokenize(self, text: str) -> list[int]: ...

    async def detokenize(self, tokens: list[int]) -> str: ...

    async def gauges(self) -> Gauges: ...

    def stream(self, request: Request, handoff: str | None) -> AsyncGenerator[Chunk]:
        """Up to a chunk with a finish reason. The request has no `output`. Closing this cancels."""

    async def prefill(self, request: Request) -> str:
        """Compute the prompt, and give what another server's `stream` takes as `handoff`."""
