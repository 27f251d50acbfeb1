"""Samples from logits on a GPU. The host only describes each row, and never reads one."""

from collections.abc import Hashable, Sequence
from copy import copy
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from baton.engine.backend import Sampled, SamplingInput
from baton.engine.sampling.logits_processor import MIN_LOGPROB, LogitsProcessor
from baton.engine.sampling.rows import LogitRows, ScoredChunk, row_sampling
from baton.kernels.triton.sampling.table import (
    NO_EDITS,
    NO_PENALTIES,
    NONE,
    Edits,
    Penalties,
    RowScores,
    SamplingTable,
    as_words,
)
from baton.runtime.requests import Score

if TYPE_CHECKING:
    from baton.kernels.triton.logits import TensorLogits


class DeviceTokens:
    """One pass over a step's rows. Each input's first row comes first, and then the proposals'.

    A row after a proposal is sampled as if the proposal were accepted. A grammar cannot take a
    token back, so an input that has one goes on in a further pass for each accepted proposal.
    """

    def __init__(
        self,
        logits: "TensorLogits",
        batch: Sequence[SamplingInput],
        first_rows: Sequence[int],
        suppressed_ids: Sequence[int],
        scored: Sequence[ScoredChunk] = (),
    ) -> None:
        self._logits, self._batch, self._first_rows = logits, batch, first_rows
        self._suppressed_ids, self._width = suppressed_ids, logits.shape[1]
        self._table, self._edits = SamplingTable(), NO_EDITS
        if suppressed_ids:
            self._edits = self._table.add_words(self._allowed().tobytes()), 0, 0
        self._score_indices: dict[int, int] = {}  # By the index of a sampled token.
        self._guess_indices: dict[int, list[int]] = {}  # By input, those after its proposals.
        self._prompt_scores = [
            (processor, self._table.score(rows[position - start], token, self._num_top(processor)))
            for processor, rows, start in scored
            for position, token in processor.unscored_prompt(start, len(rows))
        ]
        try:
            self._add_rows()
            self._queued = logits.sampler.start(logits.tensor, self._table)
        except BaseException:
            logits.sampler.slots.forget()  # The device has not counted what the slots say.
            raise

    @classmethod
    def start(
        cls,
        logits: "TensorLogits",
        batch: Sequence[SamplingInput],
        suppressed_ids: Sequence[int],
        uses: LogitRows | None,
    ) -> Self:
        rows, scored = uses or (range(logits.shape[0]), ())
        if len(rows) != len(batch):
            firsts = accumulate((1 + len(inputs.proposals) for inputs in batch[:-1]), initial=0)
            rows = [rows[first] for first in firsts]
        return cls(logits, batch, rows, suppressed_ids, scored)

    @property
    def tokens(self) -> Any:
        return self._queued.results[: len(self._batch)]

    def result(self) -> Sampled:
        tokens, scores = self._queued.wait()
        scores = scores._replace(logprobs=np.fmax(scores.logprobs, np.float32(MIN_LOGPROB)))
        for scorer, index in self._prompt_scores:
            scorer.add_prompt_score(self._score(scorer, scores, index), scores.is_finite[index])
        sampled: list[list[int | None]] = []
        going_on = {}
        for number, inputs in enumerate(self._batch):
            processor, proposals = inputs.logits_processor, inputs.proposals
            own = [self._accept(processor, number, tokens, scores)]
            sampled.append(own)
            if proposals and processor and processor.has_grammar and own[0] == proposals[0]:
                going_on[number] = inputs.after_proposal()
            for index in self._guess_indices.get(number, ()):
                if own[-1] != proposals[len(own) - 1]:
                    break
                own.append(self._accept(processor, index, tokens, scores))
        if going_on:
            rows = [self._first_rows[number] + 1 for number in going_on]
            rest = DeviceTokens(self._logits, list(going_on.values()), rows, self._suppressed_ids)
            for number, more in zip(going_on, rest.result(), strict=True):
                sampled[number] += more
        return sampled

    def _add_rows(self) -> None:
        table, slots, batch = self._table, self._logits.sampler.slots, self._batch
        penalized: dict[int, Hashable] = {
            number: object() if inputs.sequence_number is None else inputs.sequence_number
            for number, inputs in enumerate(batch)
            if inputs.sampling.is_penalized
        }
        slots.reserve(list(penalized.values()))
        guessing = []
        for number, (inputs, row) in enumerate(zip(batch, self._first_rows, strict=True)):
            sampling, penalties = inputs.sampling, NO_PENALTIES
            if number in penalized:
                factor, known = sampling.repetition_penalty, inputs.tokens
                slot = slots.count(
                    table, penalized[number], known, inputs.num_prompt_tokens, factor != 1
                )
                terms = sampling.presence_penalty, sampling.frequency_penalty
                penalties = slot, factor, *terms, 0, 0
            processor = inputs.logits_processor
            if processor or inputs.budget_enforcer:
                self._add_row(inputs, row, penalties, 0)
            else:
                table.sample(row, row_sampling(inputs), penalties, self._edits)
            if inputs.proposals and not (processor and processor.has_grammar):
                guessing.append((number, inputs, row, penalties))
        for number, inputs, row, penalties in guessing:
            guesses_at = table.add_words(as_words(inputs.proposals))
            self._guess_indices[number] = [
                self._add_row(inputs, row + count, (*penalties[:4], guesses_at, count), count)
                for count in range(1, len(inputs.proposals) + 1)
            ]

    def _add_row(self, inputs: SamplingInput, row: int, penalties: Penalties, count: int) -> int:
        """Add the row that follows the input's first `count` proposals."""
        edits, forced, processor = self._edits, None, inputs.logits_processor
        if processor:
            edits = self._edits_of(processor, len(inputs.tokens) + count - inputs.num_prompt_tokens)
        if enforcer := inputs.budget_enforcer:
            known = inputs.tokens
            if count:  # The enforcer itself must not see tokens that may be rejected.
                enforcer, known = copy(enforcer), [*known, *inputs.proposals[:count]]
            forced = enforcer.forced_token(known, inputs.num_prompt_tokens)
        options = row_sampling(inputs, count)
        index = self._table.sample(
            row, options, penalties, edits, NONE if forced is None else forced
        )
        if processor and processor.num_logprobs is not None:
            self._score_indices[index] = self._table.score(row, ~index, self._num_top(processor))
        return index

    def _edits_of(self, processor: LogitsProcessor, num_generated: int) -> Edits:
        mask_at, mask = self._edits[0], None
        if processor.has_grammar:
            mask = processor.narrow_mask(self._allowed(), self._width)
            mask_at = self._table.add_words(mask.tobytes())
        biases = processor.packed_biases(num_generated, mask)
        return mask_at, self._table.add_words(biases), len(biases) // 8

    def _accept(
        self, processor: LogitsProcessor | None, index: int, tokens: list[int], scores: RowScores
    ) -> int | None:
        token = tokens[index]
        if token == NONE or (processor and processor.has_failed):
            return None
        if processor:
            at = self._score_indices.get(index)
            processor.accept_token(
                token, None if at is None else self._score(processor, scores, at)
            )
        return token

    def _score(self, processor: LogitsProcessor, scores: RowScores, index: int) -> Score:
        count = self._num_top(processor)
        logprob, *top_logprobs = scores.logprobs[index, : 1 + count].tolist()
        return Score(logprob, scores.alternatives[index][:count], top_logprobs)

    def _num_top(self, processor: LogitsProcessor) -> int:
        return min(processor.num_logprobs or 0, self._width)

    def _allowed(self) -> NDArray[np.uint8]:
        return _mask_without(tuple(self._suppressed_ids), self._width)


@lru_cache(maxsize=8)
def _mask_without(tokens: tuple[int, ...], width: int) -> NDArray[np.uint8]:
    """A bit for each of `width` tokens, padded with zeros to whole words."""
    bits = np.arange(-(-width // 32) * 32) < width
    bits[list(tokens)] = False
    return np.packbits(bits, bitorder="little")
