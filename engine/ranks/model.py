"""A rank's share of a model, with the exchanges between its stages that make it act as a whole."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from baton.kernels.model import Batch, Hidden, Model, forward
from baton.kernels.sampling import RowSampling
from baton.kernels.spec import Floats, Indices, Stage
from baton.kernels.split import RankCoords, Split

if TYPE_CHECKING:
    from baton.engine.ranks.collectives import Communicators


class RankModel(Generic[Hidden]):
    """Every rank must be given the same batches, in the same order."""

    def __init__(
        self,
        share: Model[Hidden],
        groups: "Communicators",
        split: Split,
        place: RankCoords,
        block_size: int,
    ) -> None:
        self.spec, self._share, self._groups = share.spec, share, groups
        self._split, self._place, self._block_size = split, place, block_size
        self._exchanges = {Stage.ATTENTION} if split.copies > 1 else set()
        self._exchanges |= {Stage.OUTPUT, Stage.MLP} if split.tensor > 1 else set()

    @property
    def num_stages_run(self) -> int:
        return self._share.num_stages_run

    def follow(self, batch: Batch) -> None:
        """A step, on any rank but 0."""
        if self._place.pp_rank == self._split.pipeline - 1:
            forward(self, batch)
            return
        hidden = self.embed(batch)
        self.run(batch, hidden, self.spec.all_stages)
        self._groups.send_on(self.residual(hidden))

    def embed(self, batch: Batch) -> Hidden:
        hidden = self._share.embed(batch)
        if self._place.pp_rank > 0:
            self._groups.receive(self.residual(hidden))
        return hidden

    def run(self, batch: Batch, hidden: Hidden, stages: range) -> None:
        own, start = batch, stages.start
        if (copies := self._split.copies) > 1:
            own = batch.held_by(
                self._place.cp_rank, copies, self._block_size, self.spec.window_size
            )
        for number in (n for n in stages if n % len(Stage) in self._exchanges):
            self._share.run(own, hidden, range(start, start := number + 1))
            if number % len(Stage) == Stage.ATTENTION:
                self._groups.merge_copies(*self.attended(hidden))
            else:
                self._groups.sum_parts(self.residual(hidden))
        if start < stages.stop:
            self._share.run(own, hidden, range(start, stages.stop))
            if len(batch.logit_rows) == 0 and stages == self.spec.kv_stages:
                # No exchange follows, and blocks are lent as soon as rank 0 has ended the step.
                self._groups.await_stage(self.residual(hidden))

    def residual(self, hidden: Hidden) -> Any:
        return self._share.residual(hidden)

    def attended(self, hidden: Hidden) -> tuple[Any, Any]:
        return self._share.attended(hidden)

    def select(self, hidden: Hidden, rows: Indices) -> Hidden:
        return self._share.select(hidden, rows)

    def logits(self, hidden: Hidden) -> Floats:
        has_head = self._split.rank(self._place) == 0
        return self._share.logits(hidden) if has_head else np.empty((0, 0), np.float32)

    def sample(self, logits: Floats, choices: Sequence[RowSampling]) -> list[int | None]:
        return self._share.sample(logits, choices)
