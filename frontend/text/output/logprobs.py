"""Holds each token's logprobs back until its text is released, so that both share a delta."""

from collections import deque
from collections.abc import Callable, Sequence

from baton.frontend.text.output.deltas import PositionLogprobs, TokenLogprob
from baton.runtime.requests import Score


class LogprobsBuffer:
    def __init__(
        self, token_bytes: Callable[[int], bytes], prompt: Sequence[tuple[int, int]], start: int
    ) -> None:
        """`prompt` has a (token, offset) per prompt logprob. `start` is the reply's offset."""
        self._token_bytes, self._prompt = token_bytes, prompt
        self._held = deque[tuple[PositionLogprobs, int]]()  # Each with the offset of its end.
        self._decoded_end = self._released_end = start

    def take_prompt(self, scores: Sequence[Score]) -> list[PositionLogprobs]:
        """Returns the prompt's logprobs on the first call, and nothing on later ones."""
        prompt, self._prompt = self._prompt, ()
        pairs = zip(prompt, [None, *scores], strict=False)
        return [self._entry(token, score, offset) for (token, offset), score in pairs]

    def add(self, token: int, score: Score, num_characters: int) -> None:
        entry = self._entry(token, score, self._decoded_end)
        self._decoded_end += num_characters
        self._held.append((entry, self._decoded_end))

    def release(self, num_characters: int) -> list[PositionLogprobs]:
        """Returns the tokens whose text is now sent. A partial character waits for its rest."""
        self._released_end += num_characters
        held, entries = self._held, []
        while held and held[0][0].offset < self._released_end >= held[0][1]:
            entries.append(held.popleft()[0])
        return entries

    def finish(self, has_stop_string: bool) -> list[PositionLogprobs]:
        """Returns the remaining tokens, except those that lie wholly inside the stop string."""
        return [e for e, _ in self._held if not has_stop_string or e.offset < self._released_end]

    def _entry(self, token: int, score: Score | None, offset: int) -> PositionLogprobs:
        top = zip(score.top_tokens, score.top_logprobs, strict=True) if score else ()
        return PositionLogprobs(
            TokenLogprob(token, self._token_bytes(token), score.logprob if score else None),
            [TokenLogprob(other, self._token_bytes(other), logprob) for other, logprob in top],
            offset,
        )
