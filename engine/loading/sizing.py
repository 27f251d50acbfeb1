"""Sizes the KV pool, and derives the longest sequence from it."""

import os
from dataclasses import dataclass, replace

from baton.engine.cache.spec import PLAIN, CacheSpec
from baton.engine.loading.devices import max_seqs, step_tokens, usable_gpus
from baton.engine.ranks.topology import Topology
from baton.kernels.layout import KvLayer, KvLayout
from baton.kernels.program import Program
from baton.runtime.errors import SettingsError
from baton.runtime.host.registry import HostSlot, MemoryBudget, SharedMemory
from baton.runtime.settings.commands import EngineSettings, LLMSettings
from baton.runtime.settings.engine import EngineSection

# How `baton serve` tells a worker among how many it has divided --cpu-memory-utilization.
NUM_WORKERS_VARIABLE = "_BATON_NUM_WORKERS"

# A default pool holds this many full contexts, so that a small model does not take gigabytes.
_DEFAULT_CONTEXTS = 4
_MIN_DEFAULT_TOKENS = 32_768
# It takes at most this share of the host, because the prefix cache fills it all in time.
_HOST_SHARE = 1 / 8
_MIN_CONTEXT = 8192  # A default pool exceeds that share if it must, to hold this many tokens.
# A model's smallest pool limits its context, so a worker with less room than this is refused.
_MIN_USEFUL_CONTEXT = 2048
_HEADROOM = 0.1  # Default pools leave this share of memory to other programs.
# A sequence is named and indexed by its blocks, so some layers must be in them.
_WHOLE_LAYER_EVERY = 8


@dataclass(frozen=True, slots=True)
class Capacity:
    num_blocks: int
    pool_tokens: int  # What one sequence could hold, beside its states and window blocks.
    max_model_len: int
    limited_by: str  # What set `max_model_len`.


@dataclass(frozen=True, slots=True)
class GpuMemory:
    total_bytes: int
    free_bytes: int  # Before this worker took any.
    weight_bytes: int
    step_bytes: int = 0


def plan_layout(settings: EngineSection, layers: tuple[KvLayer, ...]) -> KvLayout:
    dtype = settings.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    return KvLayout(layers, settings.block_size, "float16" if dtype == "auto" else dtype)


def layout_for(settings: EngineSection, program: Program, max_positions: int) -> KvLayout:
    """The layout of a whole native model."""
    layers, windowed = program.kv_layers, program.windowed_layers
    layout = replace(plan_layout(settings, layers), states=program.state_layers)
    if len(windowed) == len(layers):
        windowed = frozenset(n for n in windowed if n % _WHOLE_LAYER_EVERY)
    if not windowed or program.window_size >= max_positions:
        return layout
    return replace(layout, windowed=windowed, window_size=program.window_size)


def for_kernels(settings: EngineSection, layout: KvLayout) -> KvLayout:
    """Triton writes each key as one run of bytes."""
    uses_triton = settings.kernels == "triton" or bool(usable_gpus(settings))
    return replace(layout, has_transposed_keys=not uses_triton)


def spec_for(settings: EngineSettings, layout: KvLayout) -> CacheSpec:
    """`layout` is the whole model's."""
    return CacheSpec.of(layout, Topology.of(settings).split, step_tokens(settings))


def capacity_of(
    settings: LLMSettings, max_positions: int, num_blocks: int, spec: CacheSpec = PLAIN
) -> Capacity:
    requested = settings.max_model_len
    pool_tokens = spec.longest_in(num_blocks) * settings.block_size
    shares = "--cpu-memory-utilization or --gpu-memory-utilization"
    flag = "--kv-cache-tokens" if settings.kv_cache_tokens else shares
    if not pool_tokens:
        raise SettingsError(f"the KV pool is too small for one sequence's state; raise {flag}")
    if requested and requested > max_positions:
        raise SettingsError(
            f"--max-model-len is {requested}, but this model takes at most {max_positions}; "
            "lower it"
        )
    if requested and requested > pool_tokens:
        raise SettingsError(
            f"the KV pool holds {pool_tokens} tokens, fewer than --max-model-len {requested}; "
            f"lower that, or raise {flag}"
        )
    if requested:
        return Capacity(num_blocks, pool_tokens, requested, "--max-model-len")
    if pool_tokens < max_positions:
        return Capacity(num_blocks, pool_tokens, pool_tokens, "what the KV pool holds")
    return Capacity(num_blocks, pool_tokens, max_positions, "the model's limit")


def reserve_blocks(
    slot: HostSlot,
    settings: EngineSettings,
    layout: KvLayout,
    positions: int,
    weight_bytes: int,
    shared: SharedMemory | None = None,
    spec: CacheSpec = PLAIN,
) -> int:
    """Size a rank's pool beside the host's other workers, and record it in the host's registry.

    `shared` is given if other workers may map the same copy of the weights.
    """
    topology = Topology.of(settings)
    ranks = len(topology.here), topology.split.copies
    num_sharers = int(os.environ.get(NUM_WORKERS_VARIABLE, 1)) if shared else 1
    with slot.planning_memory(shared) as budget:
        num_blocks = count_blocks(
            settings, layout, positions, weight_bytes, budget, *ranks, num_sharers, spec
        )
        slot.reserve(weight_bytes + num_blocks * layout.block_bytes)
    return num_blocks


def count_blocks(
    settings: LLMSettings,
    layout: KvLayout,
    max_positions: int,
    weight_bytes: int,
    budget: MemoryBudget,
    num_ranks_here: int = 1,
    num_copies: int = 1,
    num_sharers: int = 1,
    spec: CacheSpec = PLAIN,
) -> int:
    """The pool of one CPU rank. Under context parallelism it holds 1 in `num_copies` blocks.

    The shares of memory of `num_sharers` workers pay for one copy of the weights together.
    """

    def blocks_for(num_tokens: int) -> int:
        """For one sequence of this length."""
        num_blocks = -(-num_tokens // layout.block_size)
        return -(-spec.pages_for_one(num_blocks) // num_copies)

    limit_bytes = budget.limit_bytes // num_ranks_here
    if tokens := settings.kv_cache_tokens:
        if tokens < layout.block_size:
            raise SettingsError(f"--kv-cache-tokens must be at least a block: {layout.block_size}")
        num_blocks = _blocks_in_flag(settings, spec, num_copies)
        if (needed := weight_bytes + num_blocks * layout.block_bytes) > limit_bytes:
            raise SettingsError(
                f"the weights and a pool of {tokens} tokens take {_gb(needed)}, but there is "
                f"{_gb(limit_bytes)} of memory; lower --kv-cache-tokens"
            )
        return num_blocks
    share = int(limit_bytes * settings.cpu_memory_utilization)
    num_affordable = (share - weight_bytes // num_sharers) // layout.block_bytes
    if num_affordable < 1:
        whose = "this worker's" if num_sharers == 1 else "the workers'"
        raise SettingsError(
            f"the weights take {_gb(weight_bytes)} of {whose} {_gb(share * num_sharers)}, which "
            "leaves no KV pool; raise --cpu-memory-utilization, run fewer workers (--prefill 0), "
            "or make the weights smaller (--quantization int8, or a quantized model)"
        )
    headroom_bytes = int(budget.limit_bytes * _headroom(settings))
    spare_bytes = budget.unreserved_bytes - headroom_bytes - weight_bytes
    # Count draining workers' memory as free: they will be gone before this pool's pages are used.
    num_left = (spare_bytes + budget.draining_bytes) // layout.block_bytes
    num_needed = blocks_for(min(settings.max_model_len or max_positions, _MIN_USEFUL_CONTEXT))
    if spare_bytes < 0 or num_left < min(num_needed, num_affordable):
        raise SettingsError(
            f"the weights take {_gb(weight_bytes)}, and other workers here have left "
            f"{_gb(max(budget.unreserved_bytes - headroom_bytes, 0))}, so no useful KV pool "
            "fits; stop one of them, or give them a smaller --kv-cache-tokens"
        )
    num_in_host_share = int(budget.host_bytes * _HOST_SHARE) // num_ranks_here // layout.block_bytes
    num_min = max(
        min(blocks_for(min(max_positions, _MIN_CONTEXT)), num_left),
        blocks_for(settings.max_model_len or 0),
    )
    wanted_tokens = max(_DEFAULT_CONTEXTS * max_positions, _MIN_DEFAULT_TOKENS)
    num_pages = spec.pages_for_many(-(-wanted_tokens // layout.block_size), max_seqs(settings))
    num_wanted = -(-num_pages // num_copies)
    # Half of what is left stays for workers that start later.
    return min(num_wanted, num_affordable, max(min(num_in_host_share, num_left // 2), num_min))


def _blocks_in_flag(settings: EngineSection, spec: CacheSpec, num_copies: int) -> int:
    """One rank's pages for --kv-cache-tokens, or 0 without it. States get as much again."""
    if not (tokens := settings.kv_cache_tokens):
        return 0
    num_blocks = tokens // settings.block_size
    kv, least, most = (spec.pages_for_many(num_blocks, n) for n in (0, 1, max_seqs(settings)))
    return -(-min(max(2 * kv, least), most) // num_copies)


def _headroom(settings: EngineSection) -> float:
    """The share of memory to leave free. It shrinks if the user asks for nearly all memory."""
    own = settings.cpu_memory_utilization
    of_all = round(2 * own, 6)  # By default, `baton serve` divides it between two workers.
    return min(_HEADROOM, 1 - (of_all if of_all <= 1 else own))


def count_gpu_blocks(
    settings: EngineSection,
    layout: KvLayout,
    memory: GpuMemory,
    num_copies: int = 1,
    spec: CacheSpec = PLAIN,
) -> int:
    """The pool of one GPU rank. Under context parallelism it holds 1 in `num_copies` blocks."""
    allowed = min(int(memory.total_bytes * settings.gpu_memory_utilization), memory.free_bytes)
    num_affordable = (allowed - memory.weight_bytes - memory.step_bytes) // layout.block_bytes
    requested = _blocks_in_flag(settings, spec, num_copies)
    if num_affordable < max(requested, 1):
        raise gpu_memory_error(
            f"the weights take {_gb(memory.weight_bytes)}, a step {_gb(memory.step_bytes)} "
            f"and the pool {_gb(max(requested, 1) * layout.block_bytes)}, but this worker may have "
            f"{_gb(allowed)} of a GPU of {_gb(memory.total_bytes)} "
            f"with {_gb(memory.free_bytes)} free"
        )
    return requested or num_affordable


def gpu_memory_error(problem: str) -> SettingsError:
    return SettingsError(
        f"{problem}; lower --kv-cache-tokens, --max-num-batched-tokens or --max-num-seqs, change "
        "--gpu-memory-utilization, or give --enforce-eager, --quantization int8 or "
        "--tensor-parallel-size"
    )


def _gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB"
