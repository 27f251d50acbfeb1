"""The results that `LLM` returns, with the same fields as vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.frontend.text.output.deltas import Call, OutputDelta, PositionLogprobs, join_deltas
from baton.frontend.text.preprocess import PreparedChoice
from baton.sampling_params import SamplingParams


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # 1 is the likeliest. None for a token outside the requested top.
    decoded_token: str


Logprobs = list[dict[int, Logprob] | None]  # For each position, by token id.


@dataclass(frozen=True)
class CompletionOutput:
    """One of the `n` replies to a prompt.

    A stop token is the last of `token_ids`, but is not in `logprobs` or `cumulative_logprob`.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: str | None  # The stop string that ended the reply, if one did.
    cumulative_logprob: float | None
    logprobs: Logprobs | None
    reasoning: str
    tool_calls: list[Call]

    def finished(self) -> bool:
        return True


@dataclass(frozen=True)
class RequestOutput:
    """The result for one prompt. `prompt` is None if it was given as token ids."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class FinishedChoice:
    prepared: PreparedChoice
    deltas: list[OutputDelta]
    num_cached_tokens: int


def to_output(choices: Sequence[FinishedChoice], params: SamplingParams) -> RequestOutput:
    first = choices[0].prepared
    scored = join_deltas(choices[0].deltas).prompt_logprobs
    return RequestOutput(
        request_id=first.request.id,
        prompt=first.prompt_text,
        prompt_token_ids=list(first.request.prompt),
        prompt_logprobs=_logprobs(scored, params.prompt_logprobs),
        outputs=[_completion(index, each, params) for index, each in enumerate(choices)],
        num_cached_tokens=min(each.num_cached_tokens for each in choices),
    )


def _completion(index: int, choice: FinishedChoice, params: SamplingParams) -> CompletionOutput:
    whole, processor = join_deltas(choice.deltas), choice.prepared.processor
    total = sum(entry.chosen.logprob or 0 for entry in whole.logprobs)
    return CompletionOutput(
        index=index,
        text=whole.text,
        token_ids=processor.tokens,
        finish_reason=whole.finish_reason,
        stop_reason=processor.stops.matched,
        cumulative_logprob=None if params.logprobs is None else total,
        logprobs=_logprobs(whole.logprobs, params.logprobs),
        reasoning=whole.reasoning,
        tool_calls=whole.tool_calls,
    )


def _logprobs(entries: Sequence[PositionLogprobs], count: int | None) -> Logprobs | None:
    def describe(entry: PositionLogprobs) -> dict[int, Logprob] | None:
        if entry.chosen.logprob is None:
            return None
        ranked = [(None, entry.chosen), *enumerate(entry.top[:count], 1)]
        return {
            each.token: Logprob(each.logprob or 0.0, n, each.token_bytes.decode(errors="replace"))
            for n, each in ranked
        }

    return None if count is None else [describe(entry) for entry in entries]
