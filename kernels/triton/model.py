"""The `Executor` that runs on Triton's kernels. Its calls only queue work, until `sample` waits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory, upload
from baton.kernels.dtypes import Floats, Quantization
from baton.kernels.executor import Executor
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.model import MAX_EXTRA_LOGIT_ROWS, Batch, ScheduledChunk
from baton.kernels.pages import PageCounts, PrivateCache
from baton.kernels.program import Program, live_values
from baton.kernels.sampling import RowSampling
from baton.kernels.triton import graphs, recurrence
from baton.kernels.triton.attention import flash, paged
from baton.kernels.triton.attention.plan import Tiling
from baton.kernels.triton.batch_metadata import BatchMetadata, MetadataBuilder, StepShape
from baton.kernels.triton.checking import KernelCheck, TrialPool
from baton.kernels.triton.compiling import is_compiling
from baton.kernels.triton.device_kernels import DeviceKernels
from baton.kernels.triton.dots import IS_INTERPRETED, using_device
from baton.kernels.triton.fusion import fuse
from baton.kernels.triton.launches import Caches, Frame, bind, needing_fp32
from baton.kernels.triton.loading import Loader, product_type
from baton.kernels.triton.logits import TensorLogits
from baton.kernels.triton.sampling.checking import check_sampler
from baton.kernels.triton.sampling.sampler import DeviceSampler

_CPU = torch.device("cpu")


class TritonModel(Executor):
    """If `memory` is None, only `profile` works until `attach` is called.

    `dtype` is that of the products, by default `product_type`'s. Unless `kernels` are given, each
    is checked as soon as the type of the KV is known.
    """

    def __init__(
        self,
        program: Program,
        memory: DeviceMemory | KvMemory | None,
        *,
        device: torch.device = _CPU,
        quantization: Quantization | None = None,
        dtype: torch.dtype | None = None,
        enforce_eager: bool = False,
        max_num_seqs: int = 64,
        max_model_len: int = 8192,
        max_graph_rows: int = graphs.MAX_ROWS,
        kernels: DeviceKernels | None = None,
        loader: Loader | None = None,
    ) -> None:
        self.program, self.device = program, device
        self.dtype = dtype or product_type(program, quantization, device)
        self.kernels, self._is_checked = kernels or DeviceKernels(), kernels is not None
        self._enforces_eager, self._max_num_seqs = enforce_eager, max_num_seqs
        self._shapes = graphs.graph_shapes(max_num_seqs, max_graph_rows)
        lookups = [op for op in program.ops if isinstance(op, ops.Lookup) and op.by == "position"]
        self._max_model_len = min([max_model_len, *(op.table.shape[0] for op in lookups)])

        self._ops, self._places = fuse(program)
        self._live = live_values(self._ops, program.output, program.hidden)
        self._stretches = graphs.stretches_of(self._ops)
        self._loader = loader = loader or Loader(device, self.dtype, quantization)
        wide = needing_fp32(self._ops, program.output)
        self._launches = {}
        for index, op in enumerate(self._ops):
            if not isinstance(op, ops.Exchange | ops.KeepLogitRows):
                is_wide = not wide.isdisjoint(op.outputs[-1:])
                self._launches[index] = bind(op, loader, torch.float32 if is_wide else self.dtype)

        self.sampler = DeviceSampler(device)
        self._num_ops_run = self._num_compiles_seen = 0
        self._graphs: graphs.StepGraphs | None = None
        self._dtypes: dict[ops.Value, torch.dtype] = {}  # Of the values that leave a graph as fp32.
        self._check: KernelCheck | None = None
        self._gathered_bytes = (
            0  # What a long context takes in a step, which `profile` has none of.
        )
        if memory is not None:
            self.attach(memory)

    def sibling(
        self, program: Program, layout: KvLayout, num_blocks: int
    ) -> tuple[Executor, DeviceMemory]:
        """It has no graphs, since `profile` has left no memory for them."""
        device, dtype, loader = self.device, self.dtype, self._loader
        memory = DeviceMemory(layout, num_blocks, device)
        model = TritonModel(
            program, memory, device=device, dtype=dtype, enforce_eager=True, loader=loader
        )
        return model, memory

    def profile(self, layout: KvLayout, max_num_batched_tokens: int) -> int:
        """Measure the peak memory of a step, beyond weights and KV. Call this before `attach`."""
        self.check_kernels(layout)
        length = min(max_num_batched_tokens, self._max_model_len)
        pages = PageCounts.of(layout)
        num_pages = pages.for_private(-(-length // layout.block_size))
        self._use(DeviceMemory(layout, num_pages, self.device))
        cache = PrivateCache(pages, layout.block_size, range(num_pages))  # All chunks share it.

        def prompts(num_rows: int, wants_logits: bool = False) -> list[ScheduledChunk]:
            counts = (min(length, num_rows - done) for done in range(0, num_rows, length))
            return [cache.chunk([0] * count, 0, wants_logits, wants_logits) for count in counts]

        num_rows = max(max_num_batched_tokens, self._max_num_seqs)
        num_logits = min(num_rows, self._max_num_seqs + MAX_EXTRA_LOGIT_ROWS)
        largest = prompts(num_rows - num_logits) + prompts(num_logits, wants_logits=True)
        peak = self._peak_bytes(largest, is_sampled=True)
        if self._uses_graphs:  # They have working memory of their own, and buffers.
            peak += 2 * self._peak_bytes(prompts(max(self._shapes).num_rows), is_sampled=False)
        del self._caches
        torch.cuda.empty_cache()
        return peak + self._gathered_bytes

    def attach(self, memory: DeviceMemory | KvMemory, record: graphs.Record | None = None) -> None:
        """Take the pool, and capture the graphs, with `record` if given. No page is written."""
        home = memory.tensor.device if isinstance(memory, DeviceMemory) else _CPU
        if home.type != self.device.type:
            raise ValueError(f"the model is on {self.device}, but its KV is on {home}")
        self.check_kernels(memory.layout)
        self._use(memory)
        if not (record or self._uses_graphs):
            return

        def compute(stretch: range, metadata: BatchMetadata, inputs: graphs.Rows) -> graphs.Rows:
            frame = Frame(self.kernels, self._caches, metadata, inputs)
            self._run(frame, stretch)
            self._dtypes |= {value: rows.dtype for value, rows in frame.values.items()}
            return frame.values

        room = self._max_num_seqs * graphs.count_indices(memory.layout, self._max_model_len)
        with using_device(self.device):
            record, parts = record or graphs.cuda_recorder(), (self._stretches, self._live)
            self._graphs = graphs.StepGraphs(
                compute, *parts, record, self._shapes, room, self._builder
            )

    def synchronize(self) -> None:
        """Wait until all queued work is done, so that its KV blocks may be read."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @property
    def progress(self) -> int:
        self._num_compiles_seen += is_compiling()
        return self._num_ops_run + self._num_compiles_seen

    def begin(self, batch: Batch) -> None:
        self._shape = self._graphs.shape_for(batch) if self._graphs else None
        metadata = self._metadata_of(batch, self._shape)
        if self._graphs and self._shape and not self._graphs.load(metadata):
            self._shape, metadata = None, self._metadata_of(batch, None)
        self._frame = Frame(self.kernels, self._caches, metadata, {})

    def run(self, indices: range) -> None:
        start, stop, frame = self._places[indices.start], self._places[indices.stop], self._frame
        with using_device(self.device):
            if self._graphs and self._shape:
                num_rows = len(frame.metadata.batch.tokens)
                for stretch in (each for each in self._stretches if start <= each.start < stop):
                    frame.values = self._graphs.run(self._shape, stretch, frame.values, num_rows)
                    self._num_ops_run += len(stretch)
                    start = stretch.stop
                    if start == len(self._ops):  # These copies outlive the next replay.
                        frame.values = {value: x.clone() for value, x in frame.values.items()}
            self._run(frame, range(start, stop))

    @contextmanager
    def editing(self, value: ops.Value) -> Iterator[torch.Tensor]:
        values = self._frame.values
        rows = values[value] if value in values else self._zeros(self._frame, value)
        values[value] = rows.float().contiguous()
        yield values[value]

    def output(self) -> Any:
        assert self.program.output, "only rank 0 has an output"
        rows = self._frame.values[self.program.output]
        # A single row counts as contiguous whatever its stride, but the sampler goes by the stride.
        return TensorLogits(rows.contiguous().flatten().view(rows.shape), self.sampler)

    def sample(
        self, logits: Floats | TensorLogits, params: Sequence[RowSampling]
    ) -> list[int | None]:
        """Wait for the step even with nothing to sample, since a peer may read its blocks next."""
        if not isinstance(logits, TensorLogits):
            logits = TensorLogits(upload(logits, self.device), self.sampler)
        return logits.sample(params)

    @property
    def _uses_graphs(self) -> bool:
        is_possible = self.device.type == "cuda" and self.kernels.can_be_captured
        return is_possible and not self._enforces_eager

    def _use(self, memory: DeviceMemory | KvMemory) -> None:
        layout, program = memory.layout, self.program
        if layout.has_transposed_keys:
            raise ValueError("Triton's kernels read keys by position, but these are transposed")
        kind = getattr(torch, layout.dtype), self.device
        tilings, tile_rows = dict[Tiling, None](), dict[int, None]()
        for op in program.ops:
            if isinstance(op, ops.Attention):
                shape = op.queries.num_heads, *program.kv_layers[op.layer], op.window
                tilings |= dict.fromkeys(paged.tilings_of(*shape, *kind))
            elif isinstance(op, ops.Convolve):
                tile_rows[recurrence.convolution_tile_rows(len(op.taps))] = None
        tables = layout.num_tables, bool(layout.states)
        self._builder = MetadataBuilder(
            self.device, program.window_size, tilings, tile_rows, *tables
        )
        self._caches, self._graphs = Caches(memory), None

    def check_kernels(self, layout: KvLayout) -> None:
        if self._is_checked:
            return
        if self.device.type == "cpu" and not IS_INTERPRETED:
            raise RuntimeError("on a CPU, Triton's kernels need TRITON_INTERPRET=1 set at start")
        self._use((pool := TrialPool(layout, self.device, self._max_model_len)).memory)
        self._check = check = KernelCheck(self.kernels, pool, self.dtype)
        lookups = (op for op in self._ops if isinstance(op, ops.Lookup) and op.by == "token")
        for batch in pool.batches(min((op.table.shape[0] for op in lookups), default=1)):
            self.begin(batch)
            self.run(range(len(self.program.ops)))
        self.kernels, self._check, self._is_checked = check.kernels, None, True
        del self._frame, self._caches
        if self.device.type == "cuda" and self.kernels.attend is paged.attend:
            self._try_flash_attention(layout)
        output, dtypes = self.program.output, {self.dtype, torch.float32}
        if output and (warning := check_sampler(self.sampler, output.width, dtypes)):
            self.kernels = replace(self.kernels, warnings=(*self.kernels.warnings, warning))

    def _try_flash_attention(self, layout: KvLayout) -> None:
        plain = (op for op in self._ops if isinstance(op, ops.Attention))
        plain = (op for op in plain if not op.window and op.sinks is None)
        shapes = {(op.queries.num_heads, *layout.layers[op.layer]) for op in plain}
        with using_device(self.device):
            faster = [
                s for s in shapes if flash.is_faster(s, self.dtype, layout.dtype, self.device)
            ]
        if faster:
            self.kernels = replace(self.kernels, attend=partial(flash.attend, faster))
            self._gathered_bytes = 2 * flash.MAX_GATHERED_BYTES

    def _metadata_of(self, batch: Batch, shape: StepShape | None) -> BatchMetadata:
        metadata = self._builder.build(batch, shape)
        if fed := batch.fed:
            rows, sources = upload(np.array([fed.rows, fed.sources], np.int64), self.device)
            metadata.tokens[rows] = fed.sampled[sources].int()
        return metadata

    def _peak_bytes(self, chunks: Sequence[ScheduledChunk], is_sampled: bool) -> int:
        is_counted = self.device.type == "cuda"
        if is_counted:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        reserved = torch.cuda.memory_reserved(self.device) if is_counted else 0
        allocated = torch.cuda.memory_allocated(self.device) if is_counted else 0
        self.begin(Batch.of(chunks))
        self.run(range(len(self.program.ops)))
        if self.program.output and is_sampled:
            self.sampler.start_costliest(self.output().tensor, self._max_num_seqs)
        self.synchronize()
        del self._frame  # It holds the trial pool.
        if not is_counted:
            return 0
        return max(  # A small step fits in what the weights have reserved.
            torch.cuda.max_memory_reserved(self.device) - reserved,
            torch.cuda.max_memory_allocated(self.device) - allocated,
        )

    def _run(self, frame: Frame, indices: range) -> None:
        for index in indices:
            op, values = self._ops[index], frame.values
            if isinstance(op, ops.KeepLogitRows):
                found: Sequence[torch.Tensor] = self._keep_logit_rows(frame, op)
            elif index not in self._launches or not len(frame.metadata.tokens):
                # No row wants logits, or a trial step is passing over an exchange.
                found = [self._zeros(frame, value) for value in op.outputs]
                found = [rows.normal_() for rows in found] if self._check else found
            elif self._check:
                found = self._check.run(op, self._launches[index], frame)
            else:
                found = self._launches[index](frame)
            values.update(zip(op.outputs, found, strict=True))
            frame.values = {value: values[value] for value in self._live[index + 1]}
            self._num_ops_run += 1

    def _keep_logit_rows(self, frame: Frame, op: ops.KeepLogitRows) -> Sequence[torch.Tensor]:
        """The ops from here on run eagerly, so they get metadata with no padding."""
        whole = frame.metadata
        if (kept := whole.batch.for_logits()) is whole.batch and not self._shape:
            return [frame.values[value] for value in op.values]
        frame.metadata = replace(self._builder, has_state=False).build(kept)
        rows = upload(whole.batch.logit_rows, self.device)
        if whole.batch.fed:
            torch.index_select(whole.tokens, 0, rows, out=frame.metadata.tokens)
        found = {value: frame.values[value].index_select(0, rows) for value in op.values}
        # Another type than in an eager step would have the next kernels compiled again.
        return [x.to(self._dtypes.get(value, x.dtype)) for value, x in found.items()]

    def _zeros(self, frame: Frame, value: ops.Value) -> torch.Tensor:
        return torch.zeros(len(frame.metadata.batch.tokens), value.width, device=self.device)
