"""The executor for the C++ kernels. A whole program runs in one call into `csrc/library.cpp`."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import CDLL, Array, c_int32

import numpy as np

from baton.kernels.cores import CoreShare
from baton.kernels.dtypes import Floats, Indices, Quantization
from baton.kernels.executor import Executor
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.model import Batch
from baton.kernels.native import abi
from baton.kernels.native.lowering import LoweredProgram
from baton.kernels.native.packing import Packer, PanelStore
from baton.kernels.native.states import pack_states
from baton.kernels.ops import Lookup, Value
from baton.kernels.program import Program
from baton.kernels.sampling import RowSampling

BLOCK_SIZE_UNIT = 16  # The widest vector of keys. One must not span two blocks.
_LINE = 16  # Floats in a cache line. The widest panel is two.


class NativeModel(Executor):
    def __init__(
        self,
        library: CDLL,
        program: Program,
        memory: KvMemory,
        threads: CoreShare | int,
        quantization: Quantization | None = None,
        store: PanelStore | None = None,
        packer: Packer | None = None,
    ) -> None:
        layout = memory.layout
        if (block_size := layout.block_size) % BLOCK_SIZE_UNIT:
            raise ValueError(f"block size {block_size} must be a multiple of {BLOCK_SIZE_UNIT}")
        if not layout.has_transposed_keys:
            raise ValueError("the native kernels need transposed keys")
        if layout.layers != program.kv_layers or layout.states != program.state_layers:
            raise ValueError("the KV memory is not laid out for this program")
        self.program, self._library, self._memory = program, library, memory
        self._num_tables = layout.num_tables
        self._packer = packer = packer or Packer(library, quantization)
        self._lowered = lowered = LoweredProgram(program, packer, memory)
        packer.pack_panels(store)
        self._output = lowered.buffer_of[program.output] if program.output else None
        self._buffers: dict[int, Floats] = {}
        self._addresses, self._capacity = (abi.Rows * len(lowered.buffer_widths))(), 0
        lookups = [op for op in program.ops if isinstance(op, Lookup)]
        self._embedding_width = sum(op.out.width for op in lookups if op.takes_embeddings)
        self._num_tokens, self._num_positions, self._num_adapters = (
            min((op.table.shape[0] for op in lookups if op.by == by), default=2**31)
            for by in abi.LOOKUP_KEYS
        )

        self._cores = cores = CoreShare.of(threads)
        self._runner = library.baton_open(lowered.record, cores.max_threads)
        table = cores.busy_until_ns.ctypes.data, len(cores.busy_until_ns), cores.slot
        library.baton_share_cores(
            self._runner, abi.CoreTable(*table, cores.num_cores, cores.min_threads)
        )
        # Not at exit, when another thread may still be inside a step.
        weakref.finalize(self, library.baton_close, self._runner).atexit = False

    def sibling(
        self, program: Program, layout: KvLayout, num_blocks: int
    ) -> tuple[Executor, KvMemory]:
        memory = KvMemory(layout, num_blocks)
        return NativeModel(self._library, program, memory, self._cores, packer=self._packer), memory

    @property
    def progress(self) -> int:
        return int(self._library.baton_ops_run(self._runner))

    def begin(self, batch: Batch) -> None:
        self._check_indices(batch)
        if (num_rows := len(batch.tokens)) > self._capacity:
            for buffer in set(range(len(self._addresses))) - {self._output}:
                self._allocate(buffer, num_rows)
            self._capacity = num_rows
        if self._output is not None:
            self._allocate(self._output, len(batch.logit_rows))
        wanted, record = batch.for_logits(), self._record(batch)
        self._batches = batch, wanted  # `_step` points into these.
        records = record, record if wanted is batch else self._record(wanted)
        self._step = step = abi.Step(*records, batch.logit_rows.ctypes.data, self._addresses)
        if batch.embeddings and self._embedding_width:  # A later pipeline stage takes none.
            self._embedded = rows, embeddings = batch.embedded(self._embedding_width)
            _require_below(rows, num_rows, "row")
            step.embedded_rows, step.embeddings = rows.ctypes.data, embeddings.ctypes.data
            step.num_embedded = len(rows)
        if self._memory.layout.states:
            self._states = _, _, pages = pack_states(batch, self._memory.layout)
            _require_below(pages, self._memory.num_blocks, "page")
            step.states = abi.States(*(array.ctypes.data for array in self._states))

    def run(self, indices: range) -> None:
        first, end = (self._lowered.first_ops[edge] for edge in (indices.start, indices.stop))
        self._library.baton_run(self._runner, self._step, first, end)

    @contextmanager
    def editing(self, value: Value) -> Iterator[Floats]:
        rows = self._view(value)
        yield (copy := rows.copy())
        rows[:] = copy

    def output(self) -> Floats:
        assert self.program.output, "only rank 0 has an output"
        return self._view(self.program.output)

    def sample(self, logits: Floats, params: Sequence[RowSampling]) -> list[int | None]:
        count = len(logits)
        records = (abi.RowSampling * count)(*(abi.RowSampling(*row) for row in params))
        tokens = (c_int32 * count)()
        self._library.baton_choose(self._runner, _rows(logits), *logits.shape, records, tokens)
        return [None if token < 0 else token for token in tokens]

    def _view(self, value: Value) -> Floats:
        num_rows = len(self._batches[value in self.program.logit_values].tokens)
        return self._buffers[self._lowered.buffer_of[value]][:num_rows, : value.width]

    def _allocate(self, buffer: int, num_rows: int) -> None:
        """Rows are an odd number of cache lines apart, so that they use different cache sets."""
        stride = (-(-self._lowered.buffer_widths[buffer] // (2 * _LINE)) * 2 + 1) * _LINE
        memory = (np.empty if buffer == self._output else np.zeros)(
            num_rows * stride + _LINE, np.float32
        )
        start = -memory.ctypes.data // memory.itemsize % _LINE
        self._buffers[buffer] = memory[start : start + num_rows * stride].reshape(-1, stride)
        self._addresses[buffer] = _rows(self._buffers[buffer])

    def _check_indices(self, batch: Batch) -> None:
        """The C++ does not check indices, so they are checked here."""
        _require_below(batch.tokens, self._num_tokens, "token")
        _require_below(batch.positions, self._num_positions, "position")
        _require_below(batch.adapters, self._num_adapters, "adapter")
        if len(batch.rotary_positions) != len(batch.tokens):
            raise IndexError("a chunk needs one rotary position for each token")
        if len(batch.window_tables) < (needed := self._num_tables - 1):
            raise IndexError(f"a window block needs {needed} pages, not {len(batch.window_tables)}")
        for table in map(batch.for_table, range(self._num_tables)):
            _require_below(table.blocks, self._memory.num_blocks, "block")
            capacities = np.diff(table.block_starts) * self._memory.layout.block_size
            ends = table.positions + 1 if table.held is None else table.held[:, 1]
            if (ends[table.row_starts[1:] - 1] > capacities).any():
                raise IndexError("a sequence has more tokens than its blocks hold")

    def _record(self, batch: Batch) -> "Array[abi.Batch]":
        tables = map(batch.for_table, range(self._num_tables))
        return (abi.Batch * self._num_tables)(*map(_table_record, tables))


def _table_record(batch: Batch) -> abi.Batch:
    columns = batch.tokens, batch.positions, batch.rotary_positions, batch.adapters
    arrays = *columns, batch.row_starts, batch.blocks, batch.block_starts
    held = None if batch.held is None else batch.held.ctypes.data
    return abi.Batch(*(array.ctypes.data for array in arrays), held, len(batch.row_starts) - 1)


def _rows(array: Floats) -> abi.Rows:
    return abi.Rows(array.ctypes.data, array.strides[0] // array.itemsize)


def _require_below(indices: Indices, limit: int, what: str) -> None:
    if indices.view(np.uint32).max(initial=0) >= limit:
        raise IndexError(f"{what} ids must be from 0 to {limit - 1}")
