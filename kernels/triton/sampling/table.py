"""A step's sampling as one array of 32-bit words, so that a single upload carries all of it."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.kernels.dtypes import Floats, Indices

NONE = -1
_FIELDS = {
    "logit_row": "i",
    "key": "Q",
    "temperature": "f",
    "top_p": "f",
    "min_p": "f",
    "top_k": "I",  # In a scored row, the number of alternatives.
    "token": "i",  # The forced token, or the scored one.
    "slot": "i",  # Its row of the token counts.
    "repetition_penalty": "f",
    "presence_penalty": "f",
    "frequency_penalty": "f",
    "guesses_at": "i",  # Proposals, which count as generated for this row alone.
    "num_guesses": "i",
    "mask_at": "i",  # A bit for each token, which is set if it is allowed.
    "biases_at": "i",  # Distinct tokens, and then a float for each.
    "num_biases": "i",
}
RECORD = np.dtype([(name, f"<{code}") for name, code in _FIELDS.items()])
_pack = Struct("<" + "".join(_FIELDS.values())).pack

Penalties = tuple[int, float, float, float, int, int]  # The fields from `slot` to `num_guesses`.
Edits = tuple[int, int, int]  # Those from `mask_at` on.
NO_PENALTIES: Penalties = NONE, 1, 0, 0, 0, 0
NO_EDITS: Edits = NONE, 0, 0


class Section(NamedTuple):
    """Where a list starts in the table, in words, and how many entries it has."""

    start: int
    size: int


@dataclass(frozen=True, slots=True)
class PackedTable:
    words: Indices
    sampled: Section  # Records.
    scored: Section
    cleared: Section  # Slots.
    counted: Section  # Tokens, and then an owner for each. See `CountSlots`.
    num_alternatives: int  # The most that a scored row has.

    @property
    def score_words(self) -> int:
        """A score is the largest logit, the logprob, the alternatives' logprobs, and their ids."""
        return 2 + 2 * self.num_alternatives

    @property
    def num_result_words(self) -> int:
        """Results are the tokens as valid ids, the tokens or `NONE`, and then the scores."""
        return 2 * self.sampled.size + self.scored.size * self.score_words

    def records(self, section: Section) -> NDArray[Any]:
        return np.frombuffer(self.words, RECORD, section.size, 4 * section.start)


class RowScores(NamedTuple):
    """For each scored row. A row's alternatives past the number that it asked for hold anything."""

    is_finite: list[bool]
    logprobs: Floats  # The token's, and then the alternatives'.
    alternatives: list[list[int]]


class SamplingTable:
    def __init__(self) -> None:
        self.cleared_slots: list[int] = []
        self.counted_tokens, self.counted_owners = array("i"), array("i")
        self._arrays = bytearray()
        self._sampled: list[bytes] = []
        self._scored: list[bytes] = []
        self._num_alternatives = 0

    def add_words(self, words: bytes) -> int:
        """Returns their place, for a record to refer to."""
        self._arrays += words
        return (len(self._arrays) - len(words)) // 4

    def sample(
        self,
        logit_row: int,
        options: tuple[int, float, float, float, int],
        penalties: Penalties = NO_PENALTIES,
        edits: Edits = NO_EDITS,
        forced: int = NONE,
    ) -> int:
        """`options` are the fields of `RowSampling`. Returns the index of the row's token."""
        self._sampled.append(_pack(logit_row, *options, forced, *penalties, *edits))
        return len(self._sampled) - 1

    def score(self, logit_row: int, token: int, num_alternatives: int) -> int:
        """Ask for logprobs of the raw logits. `token` is an id, or `~index` of a sampled one."""
        options = 0, 1, 1, 0, num_alternatives
        self._scored.append(_pack(logit_row, *options, token, *NO_PENALTIES, *NO_EDITS))
        self._num_alternatives = max(self._num_alternatives, num_alternatives)
        return len(self._scored) - 1

    def count(self, tokens: Sequence[int], owner: int) -> None:
        self.counted_tokens.extend(tokens)
        if len(tokens) == 1:  # As in nearly every step.
            self.counted_owners.append(owner)
        else:
            self.counted_owners += array("i", [owner]) * len(tokens)

    def pack(self) -> PackedTable:
        """Call this once, when the table is complete."""
        counted = self.counted_tokens + self.counted_owners
        lists = (
            (b"".join(self._sampled), len(self._sampled)),
            (b"".join(self._scored), len(self._scored)),
            (as_words(self.cleared_slots), len(self.cleared_slots)),
            (counted.tobytes(), len(self.counted_tokens)),
        )
        sampled, scored, cleared, counts = (Section(self.add_words(x), n) for x, n in lists)
        words = np.frombuffer(self._arrays, np.int32)
        return PackedTable(words, sampled, scored, cleared, counts, self._num_alternatives)


def as_words(numbers: Sequence[int]) -> bytes:
    return array("i", numbers).tobytes()


@dataclass(slots=True)
class _Slot:
    index: int
    num_counted: int = 0


class CountSlots:
    """Which sequence has each row of the device's token counts, and how much of it is counted.

    A count is twice the times that a token was generated, plus 1 if the prompt has it. Likewise,
    an owner is twice a slot, plus 1 for a token of the prompt. A sequence loses its slot only to
    a new one, and is counted again if it returns, so nobody has to say when a sequence has ended.
    """

    def __init__(self) -> None:
        self.size = 0
        self._slots: dict[Hashable, _Slot] = {}  # The least recently used is first.

    def forget(self) -> None:
        self._slots.clear()

    def reserve(self, sequences: Sequence[Hashable]) -> None:
        """Give a slot to each of a step's sequences."""
        slots, new = self._slots, []
        if len(sequences) > self.size:  # The device will start over with a larger tensor.
            self.size = len(sequences)
            self.forget()
        for sequence in sequences:
            if slot := slots.pop(sequence, None):
                slots[sequence] = slot
            else:
                new.append(sequence)
        for sequence in new:
            is_full = len(slots) == self.size
            slots[sequence] = _Slot(slots.pop(next(iter(slots))).index if is_full else len(slots))

    def count(
        self,
        table: SamplingTable,
        sequence: Hashable,
        tokens: Sequence[int],
        num_prompt_tokens: int,
        counts_prompt: bool,
    ) -> int:
        """Add the tokens that are new since the sequence's last step, and return its slot."""
        slot, end = self._slots[sequence], len(tokens)
        start, slot.num_counted, owner = slot.num_counted, end, 2 * slot.index
        if not 0 < start <= end:  # It is new, or the tokens of its last step were dropped.
            table.cleared_slots.append(slot.index)
            start = num_prompt_tokens
            if counts_prompt:
                table.count(tokens[:start], owner + 1)
        table.count(tokens[start:], owner)
        return slot.index
