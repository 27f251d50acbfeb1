"""A tokenized request as engines see it, and the outputs that they return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.runtime.cache_salts import has_client_salt
from baton.runtime.callers import ANYONE, Caller
from baton.runtime.cards import Capability, GrammarKind, ModelCard, Peer
from baton.runtime.errors import ContextLengthExceeded, RequestError
from baton.runtime.reply_lengths import DEFAULT_REPLY_TOKENS, ExpectedReply
from baton.runtime.thinking import ThinkingBudget

FinishReason = Literal["stop", "length"]

# One level of priority is worth this much waiting, so a low priority is served eventually.
PRIORITY_MS = 60_000.0


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's sampler options. `engine/sampling/__init__.py` says how to add one.

    Randomness depends only on `seed`, `choice` and the position, so every worker samples alike.
    """

    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all.
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0  # Unsigned, 64 bits.
    choice: int = 0  # Which of a request's `n` completions this is.

    @property
    def is_penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, slots=True)
class PlainGrammar:
    """A constraint as the client wrote it, for external engines that lack llguidance."""

    kind: GrammarKind
    text: str  # JSON, if the kind is a schema or a list of choices.


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    priority: int = 0  # Lower is served first. Workers get it from the `Route`.
    # Tokens generated before a failover. They count toward `max_tokens`.
    output: Sequence[int] = ()
    min_tokens: int = 0  # No stop token is sampled before this many tokens.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str = ""  # In llguidance's JSON form.
    num_logprobs: int | None = None  # Top logprobs for each token. None turns logprobs off.
    # Prompt logprobs. The prefix cache is bypassed, as it has no logits.
    scores_prompt: bool = False
    plain_grammar: PlainGrammar | None = None  # Set if `grammar` is only the client's constraint.
    thinking_budget: ThinkingBudget | None = None

    @property
    def num_known(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def max_seq_len(self) -> int:
        return len(self.prompt) + self.max_tokens

    @property
    def min_length(self) -> int:
        """The fewest tokens at which the reply can end by itself."""
        return self.min_tokens if self.stop_token_ids else self.max_tokens

    def expected_reply(self, typical_tokens: int) -> ExpectedReply:
        return ExpectedReply(typical_tokens, self.min_length, self.max_tokens)

    def known_tokens(self) -> list[int]:
        return [*self.prompt, *self.output]

    def needs(self) -> list[Capability]:
        wanted: dict[Capability, object] = {
            self.plain_grammar.kind if self.plain_grammar else "lark": self.grammar,
            "prompt_logprobs": self.scores_prompt,
            "logprobs": self.num_logprobs is not None,
            "min_tokens": self.min_tokens,
            "cache_salt": has_client_salt(self.cache_salt),
        }
        return [capability for capability, is_wanted in wanted.items() if is_wanted]


@dataclass(frozen=True, slots=True)
class Route:
    """The router's decision for a request. The default is local prefill, in order of arrival."""

    prefill: Peer | None = None
    # The other fields apply to whichever worker computes the prompt.
    prefix_holder: Peer | None = None
    cached_tokens: int = 0  # Tokens that the router expects to be cached.
    yield_ms: float = 0.0  # Prompts that arrive up to this much later may overtake it.
    priority: int = 0
    # Token counts at which later prompts are likely to fork from this one. Checkpoints go there.
    fork_points: Sequence[int] = ()
    caller: Caller = ANYONE
    group: str = ""  # The same for all choices of a request, which get one share between them.
    is_retry: bool = False  # It has queued once, so it goes ahead of its equals.
    reply_tokens: int = DEFAULT_REPLY_TOKENS  # The typical length of the model's recent replies.


UNPLANNED = Route()


@dataclass(frozen=True, slots=True)
class PromptReport:
    """Where a prompt's KV came from, and how long that took."""

    cached_tokens: int = 0  # Tokens that no worker had to compute for this request.
    transferred_tokens: int = 0
    restored_tokens: int = 0  # From the decode worker's tiers.
    transport: str | None = None
    fallback: str | None = None  # Why the decode worker computed what a peer was to supply.
    transferred_bytes: int = 0
    # Consecutive phases on the decode worker.
    queue_ms: float = 0.0
    gather_ms: float = 0.0
    compute_ms: float = 0.0
    # Parts of `gather_ms`. The transfer overlaps the sender's computing.
    sender_queue_ms: float = 0.0
    sender_compute_ms: float = 0.0
    transfer_ms: float = 0.0


class Score(NamedTuple):
    """A token's logprob from the raw logits, before penalties, bias, grammar and temperature."""

    logprob: float
    top_tokens: Sequence[int]  # Likeliest first.
    top_logprobs: Sequence[float]


class Scores(NamedTuple):
    tokens: Sequence[Score]  # One for each token of the `Output`.
    prompt: Sequence[Score] = ()  # Sent with the first output. It omits the prompt's first token.


# Not frozen: one is made for every token, and frozen ones cost 4 times more.
@dataclass(slots=True)
class Output:
    """What one step produced for a request. The last has a `finish_reason` or an `error`."""

    request_id: str
    tokens: Sequence[int] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None
    prompt: PromptReport | None = None  # Comes with the first token.
    scores: Scores | None = None
    vectors: bytes = b""  # An embed worker's result, from `vectors_to_wire`.
    is_refusal: bool = False  # Whether the error is the client's fault.
    # Tokens that were guessed and computed ahead since the last output, and those that were right.
    proposed: int = 0
    accepted: int = 0


Emit = Callable[[Output], None]


def check_fits(
    model: ModelCard, prompt: Sequence[int], max_tokens: int, param: str = "prompt"
) -> None:
    """Raise a `RequestError` for `param` if the prompt is empty, too long or has unknown ids."""
    if not prompt:
        raise RequestError("the prompt is empty; it needs at least one token", param)
    if (total := len(prompt) + max_tokens) > model.max_model_len:
        raise ContextLengthExceeded(
            f"the prompt has {len(prompt)} tokens and the reply needs room for {max_tokens}, "
            f"which makes {total}; this model takes {model.max_model_len} (--max-model-len)",
            param,
            num_tokens=len(prompt),
            limit=model.max_model_len - max_tokens,
        )
    for token in min(prompt), max(prompt):
        if not 0 <= token < model.vocab_size:
            raise RequestError(
                f"the prompt holds token id {token}; this model's are 0 to {model.vocab_size - 1}",
                param,
            )
