"""The `Model` that runs on the C++ kernels. Each method is one call into `csrc/library.cpp`."""

import weakref
from collections.abc import Sequence
from ctypes import CDLL, c_float, c_int32

import numpy as np

from baton.kernels.cores import CoreShare
from baton.kernels.layout import KvMemory
from baton.kernels.model import Batch
from baton.kernels.native import abi
from baton.kernels.native.packing import Packer
from baton.kernels.sampling import RowSampling
from baton.kernels.spec import Floats, Indices, ModelSpec, Quantization
from baton.kernels.weights import Weights

BLOCK_SIZE_UNIT = 16  # The widest vector of keys. One must not span two blocks.


class NativeModel:
    def __init__(
        self,
        library: CDLL,
        spec: ModelSpec,
        weights: Weights,
        memory: KvMemory,
        threads: CoreShare | int,
        quantization: Quantization | None = None,
    ) -> None:
        layout = memory.layout
        if layout.block_size % BLOCK_SIZE_UNIT:
            raise ValueError(
                f"block size {layout.block_size} must be a multiple of {BLOCK_SIZE_UNIT}"
            )
        self.spec = spec
        self._library, self._memory = library, memory
        self._packer = packer = Packer(library, quantization)

        embedding = packer.table(weights.embedding)
        layers = (packer.layer(each, spec.window(n)) for n, each in enumerate(weights.layers))
        self._layers = (abi.Layer * spec.num_layers)(*layers)
        positions, self._embeds = weights.positions, bool(weights.embedding)
        self._num_positions = positions.shape[0] if positions else 2**31
        record = abi.Model(
            layers=self._layers,
            final_norm=packer.norm(weights.final_norm),
            rope_frequencies=packer.keep(spec.rope.frequencies if spec.rope else None),
            embedding=embedding,
            positions=packer.table(positions),
            head=packer.table(weights.head) if weights.head else embedding,
            pool=abi.KvPool(
                memory.bytes.ctypes.data, layout.block_size, abi.dtype_code(layout.dtype)
            ),
            num_layers=spec.num_layers,
            hidden_size=spec.hidden_size,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            norm_eps=spec.norm_eps,
            rope_scale=spec.rope.scale if spec.rope else 1,
            norm_kind=abi.NORM_CODES[spec.norm],
            activation=abi.ACTIVATION_CODES[spec.activation],
            is_post_norm=spec.is_post_norm,
            keeps_residual=spec.keeps_residual,
        )
        self._cores = cores = CoreShare.of(threads)
        self._runner = library.baton_open(record, cores.max_threads)
        table = cores.busy_until_ns.ctypes.data, len(cores.busy_until_ns), cores.slot
        library.baton_share_cores(
            self._runner, abi.CoreTable(*table, cores.num_cores, cores.min_threads)
        )
        # Not at exit, when another thread may still be inside a step.
        weakref.finalize(self, library.baton_close, self._runner).atexit = False

    @property
    def num_stages_run(self) -> int:
        return int(self._library.baton_stages_run(self._runner))

    def embed(self, batch: Batch) -> Floats:
        _require_below(batch.tokens, self.spec.vocab_size, "token")
        _require_below(batch.positions, self._num_positions, "position")
        hidden = np.zeros((len(batch.tokens), _padded(self.spec.hidden_size)), np.float32)
        ids = batch.tokens.ctypes.data, batch.positions.ctypes.data
        count = len(hidden) * self._embeds
        self._library.baton_embed(self._runner, *ids, count, _rows(hidden))
        return hidden

    def residual(self, hidden: Floats) -> Floats:
        return hidden

    def attended(self, hidden: Floats) -> tuple[Floats, Floats]:
        values, log_sums, spec = abi.Rows(), abi.Rows(), self.spec
        self._library.baton_attended(self._runner, values, log_sums)
        heads = _view(values, len(hidden), spec.num_heads * spec.head_dim)
        by_head = heads.reshape(len(hidden), spec.num_heads, spec.head_dim)
        return by_head, _view(log_sums, len(hidden), spec.num_heads)

    def run(self, batch: Batch, hidden: Floats, stages: range) -> None:
        _require_below(batch.blocks, self._memory.num_blocks, "block")
        capacities = np.diff(batch.block_starts) * self._memory.layout.block_size
        ends = batch.positions + 1 if batch.held is None else batch.held[:, 1]
        if (ends[batch.row_starts[1:] - 1] > capacities).any():
            raise IndexError("a sequence has more tokens than its blocks hold")
        arrays = batch.positions, batch.row_starts, batch.blocks, batch.block_starts
        held = None if batch.held is None else batch.held.ctypes.data
        record = abi.Batch(*(array.ctypes.data for array in arrays), held, len(capacities))
        self._library.baton_run(self._runner, record, _rows(hidden), stages.start, stages.stop)

    def select(self, hidden: Floats, rows: Indices) -> Floats:
        return hidden[rows]

    def logits(self, hidden: Floats) -> Floats:
        out = np.empty((len(hidden), _padded(self.spec.vocab_size)), np.float32)
        self._library.baton_logits(self._runner, _rows(hidden), len(hidden), _rows(out))
        return out[:, : self.spec.vocab_size]

    def sample(self, logits: Floats, params: Sequence[RowSampling]) -> list[int | None]:
        count = len(logits)
        records = (abi.RowSampling * count)(*(abi.RowSampling(*row) for row in params))
        tokens = (c_int32 * count)()
        self._library.baton_choose(self._runner, _rows(logits), *logits.shape, records, tokens)
        return [None if token < 0 else token for token in tokens]


def _padded(width: int) -> int:
    """Pad to the widest panel of any instruction set, so that all ranks' rows have one width."""
    return width + -width % 32


def _view(rows: abi.Rows, count: int, width: int) -> Floats:
    memory = (c_float * (count * rows.stride)).from_address(rows.data)
    return np.frombuffer(memory, np.float32).reshape(count, rows.stride)[:, :width]


def _rows(array: Floats) -> abi.Rows:
    return abi.Rows(array.ctypes.data, array.strides[0] // array.itemsize)


def _require_below(indices: Indices, limit: int, what: str) -> None:
    """The C++ does not check indices, so they are checked here."""
    if indices.view(np.uint32).max(initial=0) >= limit:
        raise IndexError(f"a {what} id is outside 0 to {limit - 1}")
