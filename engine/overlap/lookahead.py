"""Plans the step that follows the one in flight, before that one's tokens are known."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from baton.engine.backend import Step
from baton.engine.cache.manager import CacheManager
from baton.engine.sequence import Sequence, State
from baton.engine.slots.admitter import Admitter
from baton.engine.slots.queues import Queues
from baton.engine.slots.step_budget import StepBudget
from baton.engine.step_builder import build_following_step, sampling_inputs


class Lookahead:
    """The calls for a step are `plan`, `ending_step` around the one before it, and `take`."""

    def __init__(
        self, queues: Queues, cache: CacheManager, admitter: Admitter, budget: StepBudget
    ) -> None:
        self._queues, self._cache, self._admitter, self._budget = queues, cache, admitter, budget
        self.counts: dict[Sequence, int] = {}  # How many tokens each computes in the planned step.
        self._step: Step | None = None
        self._wasted: set[Sequence] = set()  # They had stopped by the time that it was taken.
        self._withheld_pages: list[int] = []

    def holds(self, sequence: Sequence) -> bool:
        """Whether the planned step, or a wasted chunk of the one in flight, uses its pages."""
        return sequence in self.counts or sequence in self._wasted

    def plan(self, in_flight: Mapping[Sequence, int]) -> Step | None:
        """The step has no sampling inputs yet. None if it would be empty, or need a preemption."""
        cache, token_sources = self._cache, _token_sources(in_flight)
        self._admitter.resume_suspended()
        available, growing, num_missing = {}, [], 0
        for sequence in self._queues.running:
            num_in_flight = in_flight.get(sequence, 0)
            is_fed = sequence in token_sources and sequence.num_tokens_left > 1
            if count := sequence.num_uncomputed - num_in_flight + is_fed:
                available[sequence] = count
                if missing := cache.num_missing(sequence, is_fed, num_in_flight):
                    growing.append((sequence, is_fed, num_in_flight))
                    num_missing += missing
        if not cache.pool.can_allocate(num_missing):
            return None
        for each in growing:
            cache.allocate(*each)
        self.counts = self._budget.spend(available, len(available))
        if not self.counts:
            return None
        if cache.rule.has_state:
            for sequence, count in self.counts.items():
                cache.begin_step(sequence, count, in_flight.get(sequence, 0))
        self._step = build_following_step(self.counts, in_flight, token_sources, cache)
        return self._step

    @contextmanager
    def ending_step(self) -> Iterator[None]:
        """Surrounds the end of any step.

        That may free a page which the planned step uses, such as a block whose duplicate was cached
        first. A fetch does not queue behind steps, so the page is withheld for one more step.
        """
        self._cache.pool.free(self._withheld_pages)
        wasted, self._wasted, self._withheld_pages = self._wasted, set(), []
        for sequence in wasted:
            if sequence.state is State.DONE:
                self._cache.release(sequence)
        if not self._step:
            yield
            return
        with self._cache.pool.withholding(self._withheld_pages):
            yield

    def take(self) -> tuple[Step, dict[Sequence, int]] | None:
        """The planned step, if any, now ready to sample, and the counts of those who go on."""
        if not (step := self._step):
            return None
        counts, wasted_chunks = {}, set()
        for index, (sequence, count) in enumerate(self.counts.items()):
            if sequence.state is State.RUNNING:
                counts[sequence] = count
            else:
                self._wasted.add(sequence)
                wasted_chunks.add(index)
        self._step, self.counts = None, {}
        inputs = sampling_inputs(counts, {})
        return replace(step, sampling_inputs=inputs, is_queued=True, wasted=wasted_chunks), counts

    def abandon(self) -> Iterable[Sequence]:
        """Forget the planned step, and return its sequences."""
        sequences, self._step, self.counts = self.counts, None, {}
        return sequences


def _token_sources(in_flight: Mapping[Sequence, int]) -> dict[Sequence, int]:
    """The index of each sequence among those that the step samples."""
    sampled = (s for s, count in in_flight.items() if s.request and s.num_uncomputed == count)
    return {sequence: index for index, sequence in enumerate(sampled)}
