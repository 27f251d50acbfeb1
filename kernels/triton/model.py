"""The `Model` that runs on Triton's kernels. Its calls only queue work, until `sample` waits."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from baton.kernels.device_memory import DeviceMemory, pool_of, upload
from baton.kernels.dtypes import Floats, Indices, ModelSpec, Quantization, Stage
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.sampling import RowSampling
from baton.kernels.triton import torch_fallbacks
from baton.kernels.triton.attention import prefill_tile_rows
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.checking import DeviceKernels, check_kernels
from baton.kernels.triton.graphs import DecodeGraphs, Record, cuda_recorder
from baton.kernels.triton.loading import DeviceLinear, Loader, product_type
from baton.kernels.triton.logits import TensorLogits
from baton.kernels.triton.operands import Attention, DeviceNorm
from baton.kernels.weights import Weights

_CPU = torch.device("cpu")
_INTERPRETER = threading.RLock()  # The interpreter patches Triton's globals while a kernel runs.


@dataclass(slots=True)
class Activations:
    residual: torch.Tensor  # In fp32.
    # A block's output, which the next norm adds to the residual.
    update: torch.Tensor | None = None
    # The queries after the QKV stage, and then attention's output.
    heads: torch.Tensor | None = None
    log_sums: torch.Tensor | None = None


class TritonModel:
    """If `memory` is None, only `profile` works until `attach` is called."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        memory: DeviceMemory | KvMemory | None,
        *,
        device: torch.device = _CPU,
        quantization: Quantization | None = None,
        enforce_eager: bool = False,
        max_num_seqs: int = 64,
        max_model_len: int = 8192,
        kernels: DeviceKernels | None = None,
    ) -> None:
        self.spec, self.device = spec, device
        self.num_stages_run = 0
        self.dtype = product_type(weights, quantization, device)
        with self._using_device():
            self.kernels = kernels or check_kernels(DeviceKernels(), device, self.dtype)
        self._max_num_seqs = max_num_seqs
        self._max_model_len = max_model_len
        if weights.positions:
            self._max_model_len = min(max_model_len, weights.positions.shape[0])
        self._is_eager = enforce_eager or device.type != "cuda" or not self.kernels.can_be_captured

        loader = Loader(spec, device, self.dtype, quantization)
        self._embedding = loader.table(weights.embedding)
        self._positions = loader.table(weights.positions)
        self._layers = [loader.layer(layer) for layer in weights.layers]
        self._final_norm = loader.norm(weights.final_norm)
        self._head = loader.table(weights.head) or self._embedding

        self._pools: Sequence[torch.Tensor] = ()  # One for each layer.
        self._graphs: DecodeGraphs | None = None
        self._last_metadata: tuple[Batch, BatchMetadata, int] | None = None
        if memory is not None:
            self.attach(memory)

    def profile(self, layout: KvLayout, max_num_batched_tokens: int) -> int:
        """Measure the peak memory of a step, beyond weights and KV. Call this before `attach`."""
        num_rows = max(max_num_batched_tokens, self._max_num_seqs)
        length = min(num_rows, self._max_model_len)
        blocks = range(-(-length // layout.block_size))
        self._use(DeviceMemory(layout, len(blocks), self.device))
        # Scoring a prompt takes logits for every row.
        counts = [min(length, num_rows - done) for done in range(0, num_rows, length)]
        prompts = [
            ScheduledChunk([0] * count, 0, blocks, True, wants_all_logits=True) for count in counts
        ]
        replies = [ScheduledChunk([0], 0, blocks, True)] * self._max_num_seqs
        peak = self._peak_bytes(prompts, is_sampled=True)
        decode_peak = self._peak_bytes(replies, is_sampled=False)  # Graphs have their own memory.
        self._pools, self._last_metadata = (), None
        torch.cuda.empty_cache()
        return peak + (0 if self._is_eager else decode_peak)

    def attach(self, memory: DeviceMemory | KvMemory, record: Record | None = None) -> None:
        """Take the pool, and capture the graphs, with `record` if given. No block is written."""
        self._use(memory)
        if record is None and self._is_eager:
            return
        blocks_per_seq = self._max_model_len // memory.layout.block_size + 1
        residual = torch.zeros(self._max_num_seqs, self.spec.hidden_size, device=self.device)

        def layers(metadata: BatchMetadata, rows: torch.Tensor) -> None:
            self._run(metadata, Activations(rows), self.spec.all_stages)

        with self._using_device():
            self._graphs = DecodeGraphs(layers, record or cuda_recorder(), residual, blocks_per_seq)

    def synchronize(self) -> None:
        """Wait until all queued work is done, so that its KV blocks may be read."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def embed(self, batch: Batch) -> Activations:
        if not self._embedding:
            shape = len(batch.tokens), self.spec.hidden_size
            return Activations(torch.zeros(shape, device=self.device))
        metadata, _ = self._metadata(batch)
        rows = self._embedding.rows(metadata.tokens)
        if self._positions:
            rows += self._positions.rows(metadata.positions)
        return Activations(rows)

    def residual(self, hidden: Activations) -> torch.Tensor:
        return hidden.residual

    def attended(self, hidden: Activations) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return hidden.heads, hidden.log_sums

    def run(self, batch: Batch, hidden: Activations, stages: range) -> None:
        metadata, graph_size = self._metadata(batch)
        with self._using_device():
            if self._graphs and graph_size and stages == self.spec.all_stages:
                self._graphs.run(graph_size, metadata, hidden.residual)
                self.num_stages_run += len(stages)
            else:
                self._run(metadata, hidden, stages)

    def select(self, hidden: Activations, rows: Indices) -> Activations:
        return Activations(hidden.residual.index_select(0, upload(rows, self.device)))

    def logits(self, hidden: Activations) -> Any:
        assert self._head, "only rank 0 has the head"
        with self._using_device():
            normed = self._normalize(hidden, self._final_norm, self.dtype)
            return TensorLogits(self._project([self._head], normed).float())

    def sample(
        self, logits: Floats | TensorLogits, params: Sequence[RowSampling]
    ) -> list[int | None]:
        """Wait for the step even with nothing to sample, since a peer may read its blocks next."""
        if not params:
            self.synchronize()
            return []
        if not isinstance(logits, TensorLogits):
            logits = TensorLogits(upload(logits, self.device))
        return logits.sample(params)

    def _using_device(self) -> AbstractContextManager[object]:
        """Triton launches on the thread's current device, whatever its tensors are on."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else _INTERPRETER

    def _use(self, memory: DeviceMemory | KvMemory) -> None:
        pool = pool_of(memory)
        if pool.device.type != self.device.type:
            raise ValueError(f"the model is on {self.device}, but its KV is on {pool.device}")
        self._pools, self._graphs, self._last_metadata = pool.unbind(1), None, None

    def _peak_bytes(self, chunks: Sequence[ScheduledChunk], is_sampled: bool) -> int:
        is_counted = self.device.type == "cuda"
        if is_counted:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        reserved = torch.cuda.memory_reserved(self.device) if is_counted else 0
        allocated = torch.cuda.memory_allocated(self.device) if is_counted else 0
        batch = Batch.of(chunks)
        hidden = self.embed(batch)
        self.run(batch, hidden, self.spec.all_stages)
        if is_sampled and self._head:
            costliest = [RowSampling(0.5, 1.0, 0.9, 0.0, 0)] * self._max_num_seqs
            self.sample(self.logits(hidden)[: len(costliest)], costliest)
        self.synchronize()
        if not is_counted:
            return 0
        return max(  # A small step fits in what the weights have reserved.
            torch.cuda.max_memory_reserved(self.device) - reserved,
            torch.cuda.max_memory_allocated(self.device) - allocated,
        )

    def _metadata(self, batch: Batch) -> tuple[BatchMetadata, int]:
        """Upload a batch's metadata once. Also returns the size of its CUDA graph, or 0."""
        if self._last_metadata is None or self._last_metadata[0] is not batch:
            assert self._pools, "the model has no KV memory yet"
            spec, size = self.spec, self._graphs.size_for(batch) if self._graphs else 0
            group = spec.num_heads // spec.num_kv_heads
            tile_rows = prefill_tile_rows(group, spec.head_dim, self._pools[0].dtype)
            metadata = BatchMetadata.of(batch, spec.window_size, tile_rows, self.device, size)
            self._last_metadata = batch, metadata, size
        return self._last_metadata[1:]

    def _run(self, metadata: BatchMetadata, hidden: Activations, stages: range) -> None:
        for number in stages:
            index, stage = divmod(number, len(Stage))
            layer = self._layers[index]
            match stage:
                case Stage.QKV:
                    normed = self._normalize(hidden, layer.attention_norm, self.dtype)
                    qkv = self._project(layer.qkv, normed)
                    hidden.heads = self.kernels.write_kv(
                        qkv, layer.heads, self._pools[index], metadata
                    )
                case Stage.ATTENTION:
                    self._attend(metadata, index, hidden)
                case Stage.OUTPUT:
                    assert hidden.heads is not None
                    update = self._project(layer.output, hidden.heads.flatten(1))
                    self._end_block(hidden, layer.attention_norm, update)
                case Stage.MLP:
                    normed = self._normalize(hidden, layer.mlp_norm, self.dtype)
                    inner = self._project(layer.up, normed)
                    inner = self.kernels.activate(inner, self.spec.activation, layer.is_gated)
                    self._end_block(hidden, layer.mlp_norm, self._project(layer.down, inner))
            self.num_stages_run += 1
        self._normalize(hidden, None, torch.float32)

    def _normalize(
        self, hidden: Activations, norm: DeviceNorm | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """Add the last block's output to the residual, and return the norm of the sum."""
        update, hidden.update = hidden.update, None
        if norm is None:
            return torch_fallbacks.normalize(hidden.residual, update, None, dtype)
        return self.kernels.normalize(hidden.residual, update, norm, dtype)

    def _end_block(
        self, hidden: Activations, norm: DeviceNorm | None, update: torch.Tensor
    ) -> None:
        if not self.spec.keeps_residual:
            hidden.residual.copy_(update)
            return
        if self.spec.is_post_norm and norm:
            hidden.residual.copy_(self._normalize(hidden, norm, torch.float32))
        hidden.update = update

    def _project(self, linears: Sequence[DeviceLinear], x: torch.Tensor) -> torch.Tensor:
        parts = [linear.apply(x, self.kernels.multiply) for linear in linears]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _attend(self, metadata: BatchMetadata, index: int, hidden: Activations) -> None:
        queries, has_window = hidden.heads, self.spec.window(index) > 0
        assert queries is not None
        hidden.heads = torch.empty_like(queries, dtype=self.dtype)
        hidden.log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        work = Attention(queries, self._pools[index], has_window, hidden.heads, hidden.log_sums)
        if len(metadata.prefill_tiles):
            self.kernels.prefill(work, metadata)
        if len(metadata.decode_tiles):
            self.kernels.decode(work, metadata)
