"""How ranks exchange activations. Every operation works in place, on an array or a tensor."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from baton.engine.ranks.socket_group import SocketGroup
from baton.kernels.split import RankCoords, Split
from baton.runtime.errors import RankLost, one_line
from baton.runtime.host.network import describe_address

if TYPE_CHECKING:
    from baton.engine.ranks.torch_group import TorchGroup


class Communicators:
    def __init__(
        self,
        rendezvous: Path | Any,
        split: Split,
        coords: RankCoords,
        host: str,
        timeout_s: float,
        gpu: int | None = None,
    ) -> None:
        """Block until the other ranks have joined. `host` is this rank's own address.

        `rendezvous` is a private folder if all ranks are on one host, and otherwise a torch store.
        """
        self.split, self.coords = split, coords

        def join(axis: str, size: int) -> "SocketGroup | TorchGroup | None":
            if size == 1:
                return None
            name, rank = "_".join(map(str, coords._replace(**{axis: -1}))), getattr(coords, axis)
            if isinstance(rendezvous, Path) and gpu is None:
                return SocketGroup(rendezvous / name, rank, size, timeout_s)
            from baton.engine.ranks.torch_group import TorchGroup, folder_store

            store = folder_store(rendezvous) if isinstance(rendezvous, Path) else rendezvous
            return TorchGroup(store, name, rank, size, host, timeout_s, gpu)

        try:
            self._tensor = join("tp_rank", split.tensor)
            self._context = join("cp_rank", split.copies)
            self._pipeline = join("pp_rank", split.pipeline)
        except OSError as error:
            raise RankLost(
                f"rank {split.rank(coords)} could not join the others in {rendezvous} "
                f"({one_line(error)}); raise --rank-timeout, or set TMPDIR to a short path"
            ) from error
        except RuntimeError as error:
            raise RankLost(
                f"rank {split.rank(coords)}, at {describe_address(host)}, could not join the "
                f"others ({one_line(error)}); hosts must reach each other on any port, "
                "and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME chooses another interface"
            ) from error

    def all_reduce(self, rows: Any) -> None:
        """Sum over the tensor-parallel ranks."""
        assert self._tensor
        self._tensor.all_reduce(rows)

    def merge_attention(self, heads: Any, log_sums: Any) -> None:
        """Each context-parallel rank attended to its own blocks. Merge them by log-sum-exp."""
        assert self._context
        own = _zeros(log_sums, *log_sums.shape, heads.shape[-1] + 1)
        own[..., :-1], own[..., -1] = heads, log_sums
        everyone = _zeros(log_sums, self._context.size, *own.shape)
        self._context.all_gather(everyone, own)
        heads[...] = (everyone[..., :-1] * _softmax(everyone[..., -1:])).sum(0)

    def send_to_next_stage(self, rows: Any) -> None:
        assert self._pipeline
        self._pipeline.send(rows, self.coords.pp_rank + 1)

    def receive_from_previous_stage(self, rows: Any) -> None:
        assert self._pipeline
        self._pipeline.receive(rows, self.coords.pp_rank - 1)

    def barrier(self, like: Any) -> None:
        """Wait for every rank of this pipeline stage. `like` says which device to use."""
        for group in filter(None, (self._context, self._tensor)):
            group.all_reduce(_zeros(like, 1))


def _zeros(like: Any, *shape: int) -> Any:
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


def _softmax(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values.softmax(0)
    weights = np.exp(values - values.max(0))
    return weights / weights.sum(0)
