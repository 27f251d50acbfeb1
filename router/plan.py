"""What the router is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.runtime.blocks import BlockName
from baton.runtime.cards import Fingerprint, Role, WorkerId


@dataclass(frozen=True, slots=True)
class Prompt:
    num_tokens: int
    # Names are rooted in a fingerprint, and a model's workers differ in theirs during an upgrade.
    names: Mapping[Fingerprint, Sequence[BlockName]]


@dataclass(frozen=True, slots=True)
class Candidate:
    """One worker, as the router saw it for one prompt."""

    worker: WorkerId
    role: Role
    cached_blocks: int
    uncached_blocks: int  # The prompt's whole blocks that it would have to compute or borrow.
    queued_blocks: int  # Those that it has yet to compute for earlier requests.
    active_blocks: int  # Those of the prompts whose replies it is writing.
    requests: int


@dataclass(frozen=True, slots=True)
class Plan:
    decode: Candidate
    prefill: Candidate | None  # None: the decode worker computes the prompt itself.
    candidates: Sequence[Candidate]
