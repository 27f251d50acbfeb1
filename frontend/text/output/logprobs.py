"""Logprobs, kept in step with a text of which some is held back."""

from collections import deque
from collections.abc import Callable, Sequence

from baton.frontend.text.output.deltas import PositionLogprobs, TokenLogprob
from baton.runtime.requests import Score


class LogprobsBuffer:
    def __init__(
        self, spell: Callable[[int], bytes], prompt: Sequence[tuple[int, int]], start: int
    ) -> None:
        """`prompt` has each token to be scored with its offset. The reply begins at `start`."""
        self._spell, self._prompt = spell, prompt
        self._held: deque[tuple[PositionLogprobs, int]] = (
            deque()
        )  # With where each one's text ends.
        self._num_written = self._num_released = start

    def of_prompt(self, scores: Sequence[Score]) -> list[PositionLogprobs]:
        """Empty after the first time."""
        prompt, self._prompt = self._prompt, ()
        pairs = zip(prompt, [None, *scores], strict=False)
        return [self._entry(token, score, offset) for (token, offset), score in pairs]

    def add(self, token: int, score: Score, num_characters: int) -> None:
        entry = self._entry(token, score, self._num_written)
        self._num_written += num_characters
        self._held.append((entry, self._num_written))

    def release(self, num_characters: int) -> list[PositionLogprobs]:
        """Those whose text is now out. Part of a character waits for the rest."""
        self._num_released += num_characters
        held, entries = self._held, []
        while held and held[0][0].offset < self._num_released >= held[0][1]:
            entries.append(held.popleft()[0])
        return entries

    def finish(self, was_cut: bool) -> list[PositionLogprobs]:
        """The rest, but for tokens that lie wholly within a stop string."""
        return [e for e, _ in self._held if not was_cut or e.offset < self._num_released]

    def _entry(self, token: int, score: Score | None, offset: int) -> PositionLogprobs:
        top = zip(score.top_tokens, score.top_logprobs, strict=True) if score else ()
        return PositionLogprobs(
            TokenLogprob(token, self._spell(token), score.logprob if score else None),
            [TokenLogprob(other, self._spell(other), logprob) for other, logprob in top],
            offset,
        )
