"""One request's logit bias, grammar mask, `min_tokens` and logprobs.

The step thread uses a processor during a step, and the event loop reads its logprobs. It changes a
row of logits on the host, and describes the same changes for a GPU to make.
"""

import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Self, TypeVar

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from baton.kernels.dtypes import Floats
from baton.runtime.errors import EngineError
from baton.runtime.grammars import Grammars
from baton.runtime.requests import Request, Score, Scores

_Answer = TypeVar("_Answer")

MIN_LOGPROB = -9999.0  # JSON has no infinity.
# Computing a mask delays every stream in the step, so its time is limited. llguidance's own limits
# count parser items, which do not tell an ambiguous grammar from a large vocabulary.
_MASK_MS, _MAX_OVERRUN_MS = 20, 250
# For each value of a mask's byte, what to add to the logits of its eight tokens.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_MASK_TERMS = np.where(_BITS, 0, -np.inf).astype(np.float32)


def needs_logits_processor(request: Request) -> bool:
    changes_logits = request.grammar or request.logit_bias or request.min_tokens
    return bool(changes_logits or request.scores_prompt or request.num_logprobs is not None)


class LogitsProcessor:
    def __init__(self, request: Request, matcher: LLMatcher | None) -> None:
        self.error: str | None = None
        # The text that the grammar forces next. The first token is certain, but the text after it
        # may be tokenized differently when its turn comes.
        self.forced_tokens: list[int] = []
        self.num_logprobs, self.has_grammar = request.num_logprobs, matcher is not None
        self._num_logits = 0
        self._request, self._matcher = request, matcher
        self._biased = np.array(list(request.logit_bias), np.intp)
        self._biases = np.array(list(request.logit_bias.values()), np.float32)
        self._stops = np.array(list(request.stop_token_ids), np.intp)
        self._num_generated = len(request.output)
        self._overrun_ms = 0.0  # The running total of time that masks took beyond `_MASK_MS` each.
        self._raw: Floats | None = None
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []
        self._is_prompt_finite = True

    @classmethod
    def of(cls, request: Request, grammars: Grammars) -> Self:
        """Compile the grammar, and advance it over the output of earlier workers. This blocks."""
        matcher = grammars.matcher(request.grammar) if request.grammar else None
        if matcher and not matcher.consume_tokens(list(request.output)):
            raise EngineError(f"the reply has left its grammar: {_first_error_line(matcher)}")
        return cls(request, matcher)

    @property
    def scores_prompt(self) -> bool:
        """Whether some of the prompt's logprobs have yet to be computed."""
        request = self._request
        return request.scores_prompt and len(self._prompt_scores) < len(request.prompt) - 1

    @property
    def has_failed(self) -> bool:
        """Under sliding windows, the last logits can be finite although earlier ones were not."""
        return bool(self.error) or not self._is_prompt_finite

    def unscored_prompt(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        """A chunk's positions and their next tokens, but for those that a preemption repeats."""
        prompt = self._request.prompt
        for position in range(len(self._prompt_scores), min(start + count, len(prompt) - 1)):
            yield position, prompt[position + 1]

    def add_prompt_score(self, score: Score, is_finite: bool) -> None:
        self._is_prompt_finite &= is_finite
        self._prompt_scores.append(score)

    def score_prompt(self, logits: Floats, start: int) -> None:
        for position, token in self.unscored_prompt(start, len(logits)):
            row = logits[position - start]
            self.add_prompt_score(self._score(row, token), bool(np.isfinite(row.max())))

    def save_raw_logits(self, logits: Floats) -> None:
        """Keep the logits for logprobs, before penalties or `apply` change them."""
        if self._request.num_logprobs is not None:
            self._raw = logits.copy()

    def apply(self, logits: Floats) -> None:
        """Apply the bias, the grammar's mask and `min_tokens`, in place."""
        self._num_logits = len(logits)
        if len(self._biased):
            known = self._biased < len(logits)
            logits[self._biased[known]] += self._biases[known]
        if matcher := self._matcher:
            logits += _MASK_TERMS.take(self._mask(matcher), axis=0).ravel()[: len(logits)]
        if self.has_failed:
            logits[:] = np.nan
        if self._num_generated < self._request.min_tokens:
            stops = self._stops[self._stops < len(logits)]
            kept, logits[stops] = logits[stops], -np.inf
            if matcher and logits.max() == -np.inf:  # The grammar allows only stopping.
                logits[stops] = kept

    def narrow_mask(self, allowed: NDArray[np.uint8], num_logits: int) -> NDArray[np.uint8]:
        """Of the tokens in a bitmask, those that the grammar allows next."""
        assert self._matcher
        self._num_logits = num_logits
        return allowed & self._mask(self._matcher)[: len(allowed)]

    def packed_biases(self, num_generated: int, mask: NDArray[np.uint8] | None) -> bytes:
        """Tokens as int32, and then what to add to each. `min_tokens` adds minus infinity."""
        holds_back = num_generated < self._request.min_tokens
        if holds_back and mask is not None:  # Unless the grammar allows only stopping.
            others, stops = mask.copy(), self._stops[self._stops < self._num_logits]
            np.bitwise_and.at(others, stops // 8, ~(1 << stops % 8).astype(np.uint8))
            holds_back = bool(others.any())
        return self._packed_biases[holds_back]

    def accept_token(self, token: int, score: Score | None = None) -> None:
        """A GPU gives the token's `score`. On the host, it comes from the saved logits."""
        self._num_generated += 1
        if self._raw is not None:
            score, self._raw = self._score(self._raw, token), None
        if score:
            self._scores.append(score)
        if self._matcher:
            self._matcher.consume_token(token)
            forced = self._timed(self._matcher.compute_ff_tokens)
            # A tokenizer may have ids that the model lacks. Computing one would fail the step.
            self.forced_tokens = list(takewhile(lambda id_: id_ < self._num_logits, forced))

    def take_scores(self, num_tokens: int, with_prompt: bool) -> Scores | None:
        """Remove the logprobs of the next tokens to send. A running step may be appending more."""
        if self._request.num_logprobs is None:
            return None
        taken = self._scores[:num_tokens]
        del self._scores[:num_tokens]
        return Scores(taken, self._prompt_scores if with_prompt else ())

    @cached_property
    def _packed_biases(self) -> list[bytes]:
        """Without the stop tokens, and with them."""
        biases = dict(self._request.logit_bias)
        return [
            np.array(list(each), np.uint32).tobytes() + np.array([*each.values()], "f4").tobytes()
            for each in (biases, biases | dict.fromkeys(self._request.stop_token_ids, -np.inf))
        ]

    def _mask(self, matcher: LLMatcher) -> NDArray[np.uint8]:
        mask = self._timed(matcher.compute_bitmask, _MASK_MS)
        if matcher.is_error():
            self.error = f"the grammar could not be followed: {_first_error_line(matcher)}"
        return np.frombuffer(mask, np.uint8)

    def _timed(self, ask_grammar: Callable[[], _Answer], allowed_ms: float = 0) -> _Answer:
        began_s = time.thread_time()  # CPU time, so that a busy machine fails no request.
        answer = ask_grammar()
        took_ms = (time.thread_time() - began_s) * 1000
        self._overrun_ms = max(0, self._overrun_ms + took_ms - allowed_ms)
        if self._overrun_ms > _MAX_OVERRUN_MS and not self.error:
            self.error = (
                f"the grammar is too costly: it took {took_ms:.0f} ms for a token, and may take "
                f"{_MASK_MS} on average; make it less ambiguous, or its terminals longer"
            )
        return answer

    def _score(self, logits: Floats, token: int) -> Score:
        shifted = logits - logits.max()
        log_total = np.log(np.exp(np.maximum(shifted, -80)).sum(dtype=np.float64))
        top = np.empty(0, np.intp)
        if count := min(self._request.num_logprobs or 0, len(logits)):
            top = np.argpartition(shifted, -count)[-count:]
            top = top[np.lexsort((top, -shifted[top]))]
        own = shifted[token] if token < len(shifted) else -np.inf
        logprobs = np.fmax(np.append(shifted[top], own) - log_total, MIN_LOGPROB)
        *top_logprobs, logprob = logprobs.astype(np.float32).tolist()
        return Score(logprob, top.tolist(), top_logprobs)


def _first_error_line(matcher: LLMatcher) -> str:
    return matcher.get_error().strip().partition("\n")[0][:500]
