"""What a request wants of its logits beyond a token: biases, a grammar, and scores.

The engine's thread works on a guide within a step, and the loop reads it between steps.
"""

import time
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from baton.kernels.spec import Floats
from baton.runtime.errors import EngineError
from baton.runtime.grammars import Grammars
from baton.runtime.requests import Request, Score, Scores

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
# A mask holds up every stream in its step. llguidance's own limits count parser items, and an
# ambiguous grammar is slow on no more of those than a sound one needs for a large vocabulary.
_MASK_MS, _MOST_OVERRUN_MS = 20, 250
# For each byte of a mask, what to add to its eight tokens' logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_MASK_TERMS = np.where(_BITS, 0, -np.inf).astype(np.float32)


def needs_logits_processor(request: Request) -> bool:
    shapes = request.grammar or request.logit_bias or request.min_tokens
    return bool(shapes or request.scores_prompt or request.num_logprobs is not None)


class LogitsProcessor:
    def __init__(self, request: Request, matcher: LLMatcher | None) -> None:
        self.error: str | None = None
        self._request, self._matcher = request, matcher
        self._biased = np.array(list(request.logit_bias), np.intp)
        self._biases = np.array(list(request.logit_bias.values()), np.float32)
        self._stops = np.array(list(request.stop_token_ids), np.intp)
        self._num_drawn = len(request.output)
        self._overrun_ms = 0.0  # What masks took beyond their share, less what later ones saved.
        self._raw: Floats | None = None
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []

    @classmethod
    def of(cls, request: Request, grammars: Grammars) -> Self:
        """Blocks while a grammar is compiled, and taken through what earlier workers wrote."""
        matcher = grammars.matcher(request.grammar) if request.grammar else None
        if matcher and not matcher.consume_tokens(list(request.output)):
            raise EngineError(f"the reply has left its grammar: {_gist(matcher)}")
        return cls(request, matcher)

    @property
    def scores_prompt(self) -> bool:
        """Whether any of the prompt has yet to be scored."""
        request = self._request
        return request.scores_prompt and len(self._prompt_scores) < len(request.prompt) - 1

    def score_prompt(self, logits: Floats, start: int) -> None:
        """The rows of positions from `start`. After a preemption, some come again."""
        prompt = self._request.prompt
        for position in range(len(self._prompt_scores), min(start + len(logits), len(prompt) - 1)):
            self._prompt_scores.append(self._score(logits[position - start], prompt[position + 1]))

    def see(self, logits: Floats) -> None:
        """The next token's logits, before anything has changed them."""
        if self._request.num_logprobs is not None:
            self._raw = logits.copy()

    def shape(self, logits: Floats) -> None:
        if len(self._biased):
            known = self._biased < len(logits)
            logits[self._biased[known]] += self._biases[known]
        if matcher := self._matcher:
            logits += _MASK_TERMS.take(self._mask(matcher), axis=0).ravel()[: len(logits)]
            if self.error:
                logits[:] = np.nan
        if self._num_drawn < self._request.min_tokens:
            stops = self._stops[self._stops < len(logits)]
            kept, logits[stops] = logits[stops], -np.inf
            if matcher and logits.max() == -np.inf:  # The grammar is at its end.
                logits[stops] = kept

    def take(self, token: int) -> None:
        self._num_drawn += 1
        if self._raw is not None:
            self._scores.append(self._score(self._raw, token))
            self._raw = None
        if self._matcher:
            self._matcher.consume_token(token)

    def take_scores(self, num_tokens: int, with_prompt: bool) -> Scores | None:
        """Of the next tokens to be sent. A step in progress may be adding one behind them."""
        if self._request.num_logprobs is None:
            return None
        taken = self._scores[:num_tokens]
        del self._scores[:num_tokens]
        return Scores(taken, self._prompt_scores if with_prompt else ())

    def _mask(self, matcher: LLMatcher) -> NDArray[np.uint8]:
        began_s = time.thread_time()  # Not the clock, so that a busy machine fails no request.
        mask = matcher.compute_bitmask()
        took_ms = (time.thread_time() - began_s) * 1000
        self._overrun_ms = max(0, self._overrun_ms + took_ms - _MASK_MS)
        if matcher.is_error():
            self.error = f"the grammar could not be followed: {_gist(matcher)}"
        elif self._overrun_ms > _MOST_OVERRUN_MS:
            self.error = (
                f"the grammar is too costly: it took {took_ms:.0f} ms for a token, and may take "
                f"{_MASK_MS} on average; make it less ambiguous, or its terminals longer"
            )
        return np.frombuffer(mask, np.uint8)

    def _score(self, logits: Floats, token: int) -> Score:
        shifted = logits - logits.max()
        log_total = np.log(np.exp(np.maximum(shifted, -80)).sum(dtype=np.float64))
        top = np.empty(0, np.intp)
        if count := min(self._request.num_logprobs or 0, len(logits)):
            top = np.argpartition(shifted, -count)[-count:]
            top = top[np.lexsort((top, -shifted[top]))]
        own = shifted[token] if token < len(shifted) else -np.inf
        logprobs = np.fmax(np.append(shifted[top], own) - log_total, _LEAST_LOGPROB)
        *top_logprobs, logprob = logprobs.astype(np.float32).tolist()
        return Score(logprob, top.tolist(), top_logprobs)


def _gist(matcher: LLMatcher) -> str:
    return matcher.get_error().strip().partition("\n")[0][:500]
