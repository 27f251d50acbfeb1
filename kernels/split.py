"""How a worker's layers, heads and KV blocks are divided among its ranks."""

from dataclasses import dataclass
from typing import NamedTuple


class RankCoords(NamedTuple):
    pp_rank: int  # Pipeline parallelism: which layers.
    cp_rank: int  # Context parallelism: which KV blocks.
    tp_rank: int  # Tensor parallelism: which heads, and which of the MLP's columns.


@dataclass(frozen=True, slots=True)
class Split:
    """The parallel sizes. `copies` is the context-parallel size: each copy has all the weights.

    KV block `b` belongs to copy `b % copies`, where it is block `b // copies`.
    """

    tensor: int = 1
    pipeline: int = 1
    copies: int = 1

    @property
    def num_ranks(self) -> int:
        return self.tensor * self.pipeline * self.copies

    def coords(self, rank: int) -> RankCoords:
        """Rank 0 is in the last pipeline stage, because its engine needs the logits."""
        rest, tp_rank = divmod(rank, self.tensor)
        from_last, cp_rank = divmod(rest, self.copies)
        return RankCoords(self.pipeline - 1 - from_last, cp_rank, tp_rank)

    def rank(self, coords: RankCoords) -> int:
        from_last = self.pipeline - 1 - coords.pp_rank
        return (from_last * self.copies + coords.cp_rank) * self.tensor + coords.tp_rank

    def layers(self, pp_rank: int, num_layers: int) -> range:
        """Earlier stages take any extra layers, because the last one also has the LM head."""
        start, stop = (-(-num_layers * edge // self.pipeline) for edge in (pp_rank, pp_rank + 1))
        return range(start, stop)

    def heads(self, tp_rank: int, num_heads: int) -> range:
        """With fewer KV heads than ranks, each head is replicated on neighbouring ranks."""
        first = tp_rank * num_heads // self.tensor
        return range(first, first + max(num_heads // self.tensor, 1))


WHOLE = Split()
