"""CUDA graphs for decode-only steps. A batch is padded to the next captured size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from baton.kernels.model import Batch
from baton.kernels.triton.batch_metadata import BatchMetadata

Replay = Callable[[], object]
Record = Callable[[Replay], Replay]


def cuda_recorder() -> Record:
    """Its graphs share their working memory, since only one runs at a time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def record(step: Replay) -> Replay:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Compiles the kernels, and gives the stream its matrix library's workspace.
        graph = torch.cuda.CUDAGraph()
        # Other threads may be moving KV meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            step()
        return graph.replay

    return record


def padded_sizes(max_num_seqs: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, max_num_seqs, 32)]
    return [*(size for size in sizes if size < max_num_seqs), max_num_seqs]


@dataclass(frozen=True, slots=True)
class _Graph:
    metadata: BatchMetadata
    residual: torch.Tensor
    replay: Replay


class DecodeGraphs:
    def __init__(
        self,
        layers: Callable[[BatchMetadata, torch.Tensor], None],
        record: Record,
        residual: torch.Tensor,
        blocks_per_seq: int,
    ) -> None:
        """`layers` runs every layer in place. `residual` is the buffer for the largest batch."""
        self._graphs: dict[int, _Graph] = {}
        for size in reversed(padded_sizes(len(residual))):  # Small ones reuse large ones' memory.
            metadata = BatchMetadata.blank(size, size * blocks_per_seq, residual.device)
            rows = residual[:size]
            self._graphs[size] = _Graph(metadata, rows, record(partial(layers, metadata, rows)))

    def size_for(self, batch: Batch) -> int:
        """The number of rows to pad the batch to, or 0 if no graph fits it."""
        num_rows = len(batch.tokens)
        if batch.held is not None or num_rows != len(batch.row_starts) - 1:
            return 0
        size = min((size for size in self._graphs if size >= num_rows), default=0)
        return size if size and len(batch.blocks) <= len(self._graphs[size].metadata.blocks) else 0

    def run(self, size: int, metadata: BatchMetadata, residual: torch.Tensor) -> None:
        graph, num_rows = self._graphs[size], len(residual)
        graph.metadata.buffer[: len(metadata.buffer)] = metadata.buffer
        graph.residual[:num_rows] = residual
        if num_rows < size:
            graph.residual[num_rows:].zero_()  # Or padding rows would grow with each step.
        graph.replay()
        residual.copy_(graph.residual[:num_rows])
