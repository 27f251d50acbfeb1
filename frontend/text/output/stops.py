"""Ending a text at the first stop string, however the text was cut into pieces."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        # For each stop, the end of the text so far that could still grow into it.
        self._partial = dict.fromkeys(filter(None, stops), "")
        self._held = ""  # The longest of those.

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._partial:
            return piece
        text, found = self._held + piece, []
        for stop, partial in self._partial.items():
            tail = partial + piece
            if (at := tail.find(stop)) >= 0:
                start = len(text) - len(tail) + at
                found.append((start + len(stop), start, stop))
            self._partial[stop] = partial_match(tail, stop)
        if found:
            # The one that ends first, since a finer cut would have stopped there.
            _, start, self.matched = min(found)
            self._held = ""
            return text[:start]
        self._held = max(self._partial.values(), key=len)
        return text[: len(text) - len(self._held)]

    def flush(self) -> str:
        """At the end of the text, what was held back in case it became a stop string."""
        held, self._held = self._held, ""
        return held


def partial_match(text: str, stop: str) -> str:
    """The longest end of `text` that could still grow into `stop`."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return text[at:]
        at += 1
    return ""
