"""How one worker's model and KV are dealt out to its ranks."""

from dataclasses import dataclass
from typing import NamedTuple


class RankCoords(NamedTuple):
    pp_rank: int  # Of the pipeline: which layers.
    cp_rank: int  # Of the model: which blocks.
    tp_rank: int  # Of each layer: which heads, and which of the MLP's columns.


@dataclass(frozen=True, slots=True)
class Split:
    """Block `b` lies with copy `b % copies`, as its block `b // copies`."""

    tensor: int = 1
    pipeline: int = 1
    copies: int = 1

    @property
    def num_ranks(self) -> int:
        return self.tensor * self.pipeline * self.copies

    def place(self, rank: int) -> RankCoords:
        """Rank 0 is in the last stage, since it has the engine, which wants the logits."""
        rest, part = divmod(rank, self.tensor)
        from_last, copy = divmod(rest, self.copies)
        return RankCoords(self.pipeline - 1 - from_last, copy, part)

    def rank(self, place: RankCoords) -> int:
        from_last = self.pipeline - 1 - place.pp_rank
        return (from_last * self.copies + place.cp_rank) * self.tensor + place.tp_rank

    def layers(self, stage: int, num_layers: int) -> range:
        """Any spare ones go first, since the last stage has the head as well."""
        start, stop = (-(-num_layers * edge // self.pipeline) for edge in (stage, stage + 1))
        return range(start, stop)

    def heads(self, part: int, num_heads: int) -> range:
        """With more parts than heads, as there may be of KV heads, neighbours each keep one."""
        first = part * num_heads // self.tensor
        return range(first, first + max(num_heads // self.tensor, 1))


WHOLE = Split()
