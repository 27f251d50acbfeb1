"""Wraps a rank's shard with the collectives that make it behave like the whole model."""

from typing import Generic

import numpy as np

from baton.engine.ranks.collectives import Communicators
from baton.kernels.model import Batch, Hidden, Model, forward
from baton.kernels.spec import Floats, Stage


class RankModel(Generic[Hidden]):
    """Every rank must be given the same batches, in the same order."""

    def __init__(self, shard: Model[Hidden], groups: Communicators, block_size: int) -> None:
        self.spec, self._shard, self._groups, split = shard.spec, shard, groups, groups.split
        self._split, self._coords, self._block_size = split, groups.coords, block_size
        # These methods of `Model` involve no other rank.
        self.residual, self.attended = shard.residual, shard.attended
        self.select, self.sample = shard.select, shard.sample
        self._collective_stages = {Stage.ATTENTION} if split.copies > 1 else set()
        self._collective_stages |= {Stage.OUTPUT, Stage.MLP} if split.tensor > 1 else set()

    @property
    def num_stages_run(self) -> int:
        return self._shard.num_stages_run

    def run_as_follower(self, batch: Batch) -> None:
        if self._coords.pp_rank == self._split.pipeline - 1:
            forward(self, batch)
            return
        hidden = self.embed(batch)
        self.run(batch, hidden, self.spec.all_stages)
        self._groups.send_to_next_stage(self.residual(hidden))

    def embed(self, batch: Batch) -> Hidden:
        hidden = self._shard.embed(batch)
        if self._coords.pp_rank > 0:
            self._groups.receive_from_previous_stage(self.residual(hidden))
        return hidden

    def run(self, batch: Batch, hidden: Hidden, stages: range) -> None:
        own, start = batch, stages.start
        if (copies := self._split.copies) > 1:
            own = batch.for_context_rank(
                self._coords.cp_rank, copies, self._block_size, self.spec.window_size
            )
        for number in (n for n in stages if n % len(Stage) in self._collective_stages):
            self._shard.run(own, hidden, range(start, start := number + 1))
            if number % len(Stage) == Stage.ATTENTION:
                self._groups.merge_attention(*self.attended(hidden))
            else:
                self._groups.all_reduce(self.residual(hidden))
        if start < stages.stop:
            self._shard.run(own, hidden, range(start, stages.stop))
            if len(batch.logit_rows) == 0 and stages == self.spec.kv_stages:
                # No collective follows, yet peers may read the blocks once rank 0 ends the step.
                self._groups.barrier(self.residual(hidden))

    def logits(self, hidden: Hidden) -> Floats:
        has_head = self._split.rank(self._coords) == 0
        return self._shard.logits(hidden) if has_head else np.empty((0, 0), np.float32)
