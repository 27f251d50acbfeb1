"""A request as engines see it, in tokens, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.runtime.cards import Capability, ModelCard, Peer, ShapeKind
from baton.runtime.errors import ContextLengthExceeded, RequestError

FinishReason = Literal["stop", "length"]

# A level of priority counts as this much waiting, so that a low one is served in the end.
PRIORITY_MS = 60_000.0


@dataclass(frozen=True, slots=True)
class Sampling:
    """Randomness is a function of (`seed`, `choice`, position), so any worker draws the same."""

    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all.
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0  # Unsigned, 64 bits.
    choice: int = 0


@dataclass(frozen=True, slots=True)
class PlainGrammar:
    """A grammar as its client wrote it, which more engines understand than llguidance's form."""

    kind: ShapeKind
    text: str  # A schema or a list of choices is JSON.


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    priority: int = 0  # Lower goes first. It reaches workers in the route.
    output: Sequence[int] = ()  # What earlier workers made of it. It counts toward `max_tokens`.
    min_tokens: int = 0  # Until then, no stop token is drawn.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str = ""  # In llguidance's JSON form.
    num_logprobs: int | None = None  # The likeliest tokens to report with each. None: no scores.
    scores_prompt: bool = False  # Then nothing cached is used, since a cache holds no logits.
    plain_grammar: PlainGrammar | None = None  # Where the grammar has nothing else in it.

    @property
    def num_known(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.max_tokens

    def known_tokens(self) -> list[int]:
        return [*self.prompt, *self.output]

    def needs(self) -> list[Capability]:
        wanted: dict[Capability, object] = {
            self.plain_grammar.kind if self.plain_grammar else "lark": self.grammar,
            "prompt_logprobs": self.scores_prompt,
            "logprobs": self.num_logprobs is not None,
            "min_tokens": self.min_tokens,
            "cache_salt": self.cache_salt,
        }
        return [capability for capability, is_wanted in wanted.items() if is_wanted]


@dataclass(frozen=True, slots=True)
class Route:
    """The router's plan, as workers need it. By default: compute here, in order of arrival."""

    prefill: Peer | None = None
    # The rest is for whichever worker computes the prompt.
    prefix_holder: Peer | None = None
    cached_tokens: int = 0  # Those that are expected to need no computing.
    yield_ms: float = 0.0  # For how long prompts that arrive later may pass it.
    priority: int = 0


UNPLANNED = Route()


@dataclass(frozen=True, slots=True)
class PromptReport:
    """Where a prompt's KV came from, and how long that took."""

    cached_tokens: int = 0  # Those that no worker computed for this request.
    transferred_tokens: int = 0
    restored_tokens: int = 0  # From the decode worker's tiers.
    transport: str | None = None
    fallback: str | None = None  # Why the decode worker computed what a peer was to supply.
    transferred_bytes: int = 0
    # At the decode worker, one after another.
    queue_ms: float = 0.0
    gather_ms: float = 0.0
    compute_ms: float = 0.0
    # Within `gather_ms`. The reads overlap the lender's computing.
    sender_queue_ms: float = 0.0
    sender_compute_ms: float = 0.0
    transfer_ms: float = 0.0


class Score(NamedTuple):
    """Of a token, by the model alone: before penalties, biases, grammars and temperature."""

    logprob: float
    top_tokens: Sequence[int]  # Likeliest first.
    top_logprobs: Sequence[float]


class Scores(NamedTuple):
    tokens: Sequence[Score]  # One for each of an output's.
    prompt: Sequence[Score] = ()  # With the first token. The prompt's first token has none.


@dataclass(slots=True)  # Freezing it would quadruple the cost of making one, for every token.
class Output:
    """One step's news of a request. It is the last if it has a `finish_reason` or an `error`."""

    request_id: str
    tokens: Sequence[int] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None
    prompt: PromptReport | None = None  # Comes with the first token.
    scores: Scores | None = None
    vectors: bytes = b""  # An embed worker's answer, as on the wire.
    is_refusal: bool = False  # Whether the error is the client's.


Emit = Callable[[Output], None]


def check_fits(
    model: ModelCard, prompt: Sequence[int], max_tokens: int, param: str = "prompt"
) -> None:
    """Raises a `RequestError` that blames `param` unless the model can take this much."""
    if not prompt:
        raise RequestError("the prompt is empty; it needs at least one token", param)
    if (total := len(prompt) + max_tokens) > model.max_model_len:
        raise ContextLengthExceeded(
            f"the prompt has {len(prompt)} tokens and the reply needs room for {max_tokens}, "
            f"which makes {total}; this model takes {model.max_model_len} (--max-model-len)",
            param,
        )
    for token in min(prompt), max(prompt):
        if not 0 <= token < model.vocab_size:
            raise RequestError(
                f"the prompt holds token id {token}; this model's are 0 to {model.vocab_size - 1}",
                param,
            )
