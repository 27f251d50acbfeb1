"""CUDA graphs for steps of up to some hundred rows, which launching would take longer than.

A step is padded to the next captured size. A graph ends where ranks exchange rows, so a split model
has one for each stretch between. The last ends at `KeepLogitRows`: the few ops after that are
launched while the graph runs, on only the rows that want logits.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch

from baton.kernels import ops
from baton.kernels.layout import KvLayout
from baton.kernels.model import Batch
from baton.kernels.ops import Value
from baton.kernels.pages import PageCounts
from baton.kernels.triton.batch_metadata import (
    BatchMetadata,
    MetadataBuilder,
    StepShape,
    writes_logs,
)

Rows = dict[Value, torch.Tensor]
Replay = Callable[[], object]
Record = Callable[[Replay], Replay]
Compute = Callable[[range, BatchMetadata, Rows], Rows]

MAX_ROWS = 512
_MOST_STATES = 4  # A source, and the saves that are not in its place.
_MOST_LOGGED_ROWS = 16


def cuda_recorder() -> Record:
    """Its graphs share their working memory, since only one runs at a time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def record(step: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Compiles the kernels, and gives the stream its matrix library's workspace.
            # Other threads may be moving KV meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    return record


def padded_sizes(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, most, 64)]
    return [*(size for size in sizes if size < most), most]


def graph_shapes(max_num_seqs: int, max_rows: int) -> list[StepShape]:
    """Largest first, so that the small graphs reuse the large ones' memory."""
    decodes = [StepShape(size, size, True) for size in padded_sizes(max_num_seqs)]
    sizes = padded_sizes(max_rows)
    mixed = [
        StepShape(size, min(size, max_num_seqs + size - smaller), False)
        for smaller, size in pairwise(sizes)
    ]
    return sorted(decodes + mixed, reverse=True)


def count_indices(layout: KvLayout, max_model_len: int) -> int:
    """The room for one sequence's lists of pages. A step that needs more runs eagerly."""
    counts, num_blocks = PageCounts.of(layout), max_model_len // layout.block_size + 1
    for_state = _MOST_STATES * (counts.state + 2) + _MOST_LOGGED_ROWS * counts.log_row
    return num_blocks * layout.num_tables + for_state * bool(layout.states)


def stretches_of(fused: Sequence[ops.Op]) -> list[range]:
    """The runs of ops that a graph can hold."""
    found, start = [], 0
    for index, op in enumerate([*fused, None]):
        if op is None or isinstance(op, ops.Exchange | ops.KeepLogitRows):
            found += [range(start, index)] * (start < index)
            start = index + 1
            if isinstance(op, ops.KeepLogitRows):
                break
    return found


class StepGraphs:
    """For each shape, a graph of each stretch. They all work on the same buffers."""

    def __init__(
        self,
        compute: Compute,
        stretches: Sequence[range],
        live: Sequence[Sequence[Value]],
        record: Record,
        shapes: Sequence[StepShape],
        num_indices: int,
        builder: MetadataBuilder,
    ) -> None:
        """`live` is from `live_values`, and `num_indices` is the room for all lists of pages."""
        self.stretches, self._live, self._shapes = stretches, live, sorted(shapes)
        self._buffers = _assign_buffers(stretches, live, max(shapes).num_rows, builder.device)
        num_indices += max(len(builder.blank(shape).buffer) for shape in shapes)
        self._indices = torch.zeros(num_indices, dtype=torch.int32, device=builder.device)

        def step(stretch: range, metadata: BatchMetadata, size: int) -> None:
            inputs = self._rows(stretch.start, size)
            found = compute(stretch, metadata, dict(inputs))
            for value, rows in self._rows(stretch.stop, size).items():
                if value not in inputs:
                    rows.copy_(found[value])

        self._replays: dict[tuple[StepShape, int], Replay] = {}
        for shape in shapes:
            metadata = builder.blank(shape, self._indices)
            for stretch in stretches:
                run = partial(step, stretch, metadata, shape.num_rows)
                with _pausing_gc():
                    self._replays[shape, stretch.start] = record(run)

    def shape_for(self, batch: Batch) -> StepShape | None:
        """The smallest that fits, if any does."""
        num_rows, num_chunks = len(batch.tokens), len(batch.row_starts) - 1
        is_decode = num_rows == num_chunks and not writes_logs(batch)
        fitting = (
            shape
            for shape in self._shapes
            if num_rows <= shape.num_rows
            and num_chunks + shape.num_rows - num_rows <= shape.num_chunks
            and (is_decode or not shape.is_decode)
        )
        return None if batch.embeddings else min(fitting, key=_cost, default=None)

    def load(self, metadata: BatchMetadata) -> bool:
        """Make this the step that `run` computes. False if its lists of pages are too long."""
        if fits := len(metadata.buffer) <= len(self._indices):
            self._indices[: len(metadata.buffer)] = metadata.buffer
        return fits

    def run(self, shape: StepShape, stretch: range, values: Rows, num_rows: int) -> Rows:
        """The result is valid until the next call, and may be changed in place for that."""
        for value, rows in self._rows(stretch.start, num_rows).items():
            if value in values and values[value].data_ptr() != rows.data_ptr():
                rows.copy_(values[value])
        self._replays[shape, stretch.start]()
        return self._rows(stretch.stop, num_rows)

    def _rows(self, index: int, count: int) -> Rows:
        return {value: self._buffers[value][:count] for value in self._live[index]}


@contextmanager
def _pausing_gc() -> Iterator[None]:
    """A collection may destroy a dead model's graphs, which makes a capture in progress fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _cost(shape: StepShape) -> tuple[int, bool]:
    return shape.num_rows, not shape.is_decode


def _assign_buffers(
    stretches: Sequence[range], live: Sequence[Sequence[Value]], num_rows: int, device: torch.device
) -> Rows:
    """A buffer for each value that enters or leaves a graph. Dead values give theirs up."""
    buffers: Rows = {}
    held, free = set[Value](), defaultdict[int, list[torch.Tensor]](list)
    for stretch in stretches:
        needed = dict.fromkeys([*live[stretch.start], *live[stretch.stop]])
        for value in held - needed.keys():
            free[value.width].append(buffers[value])
        for value in (each for each in needed if each not in held):
            spare = free[value.width]
            buffers[value] = (
                spare.pop() if spare else torch.zeros(num_rows, value.width, device=device)
            )
        held = set(needed)
    return buffers
