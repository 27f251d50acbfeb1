"""Divides a step's token budget among the running sequences and those that it admits."""

from collections.abc import Mapping
from math import inf

from baton.engine.sequence import Sequence
from baton.engine.slots.admitter import Admitter
from baton.kernels.model import MAX_EXTRA_LOGIT_ROWS


class StepBudget:
    def __init__(self, admitter: Admitter, max_num_batched_tokens: int) -> None:
        self._admitter, self._max_num_batched_tokens = admitter, max_num_batched_tokens
        self._is_cut_short = False  # Whether the latest step left out the prompts over their share.
        self._available: Mapping[Sequence, int] = {}
        self._counts: dict[Sequence, int] = {}
        self._num_logit_rows_left = 0

    @property
    def num_left_for_proposals(self) -> int:
        """In the latest step."""
        num_left = self._max_num_batched_tokens - sum(self._counts.values())
        return min(num_left, self._num_logit_rows_left)

    def spend(self, available: Mapping[Sequence, int], max_num_short: int) -> dict[Sequence, int]:
        """How many tokens each sequence computes in a new step.

        `available` has the tokens that each running one could compute. Those with at most a block
        of them go first, up to `max_num_short` sequences.
        """
        admitter, budget, prefilling = self._admitter, self._max_num_batched_tokens, []
        admitter.order_prompts()
        counts = self._counts = {}
        self._available, self._num_logit_rows_left = available, MAX_EXTRA_LOGIT_ROWS
        for sequence, num_tokens in available.items():
            if num_tokens > sequence.block_size or admitter.is_over_share(sequence):
                prefilling.append(sequence)
            elif len(counts) < max_num_short:
                budget -= self._add(sequence, budget)
        left = self._add_prompts(prefilling, budget, over_share=False)
        # A chat's first token comes when its step ends, so a burst may not fill that step. It may
        # fill the next, or a stream of chats would starve it.
        self._is_cut_short = (
            admitter.has_over_share
            and not self._is_cut_short
            and left > self._max_num_batched_tokens // 2
            and any(not (each.is_replying or admitter.is_over_share(each)) for each in counts)
        )
        if admitter.has_over_share:
            self._add_prompts(prefilling, 0 if self._is_cut_short else left, over_share=True)
        return counts

    def _add_prompts(self, prefilling: list[Sequence], budget: int, over_share: bool) -> int:
        """Add those within their share, or else the others. Returns what is left of the budget."""
        admitter = self._admitter
        for sequence in sorted(prefilling, key=admitter.place):
            if (place := admitter.place(sequence))[0] == over_share:
                budget = admitter.admit(budget, self._add, before=place)
                budget -= self._add(sequence, budget)
        return admitter.admit(budget, self._add, before=(over_share, inf))

    def _add(self, sequence: Sequence, budget: int) -> int:
        num_tokens = min(self._available.get(sequence) or sequence.num_uncomputed, budget)
        if (processor := sequence.logits_processor) and processor.scores_prompt:
            num_tokens = min(num_tokens, self._num_logit_rows_left)
            self._num_logit_rows_left -= num_tokens
        if num_tokens:
            self._counts[sequence], sequence.has_begun = num_tokens, True
        return num_tokens
