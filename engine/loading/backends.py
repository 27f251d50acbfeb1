"""Finds a model, sizes its pool and loads its weights, on the back end that can run it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from baton.engine.backend import Backend
from baton.engine.calibration import StepLimits
from baton.engine.loading.choice import Decoder, TransformersDecoder, choose_decoder
from baton.engine.loading.devices import KernelInfo, max_seqs, step_tokens, usable_gpus
from baton.engine.loading.shard import Shard
from baton.engine.loading.sizing import Capacity, capacity_of, reserve_blocks, spec_for
from baton.engine.mock import MockBackend
from baton.engine.model_backend import ModelBackend
from baton.engine.ranks.leader import load_ranks
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.ranks.rendezvous import gather_ranks
from baton.engine.ranks.topology import Topology
from baton.kernels.cores import CoreShare
from baton.kernels.layout import BlockMemory, KvMemory
from baton.kernels.model import Model
from baton.runtime.errors import SettingsError
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles, find_model
from baton.runtime.model_files.text_files import read_suppressed_ids
from baton.runtime.settings.commands import EngineSettings


@dataclass(frozen=True, slots=True)
class LoadedBackend:
    backend: Backend
    kernels: KernelInfo
    capacity: Capacity
    slot: HostSlot | None  # None on a GPU.
    cores: CoreShare | None
    weights: str  # Their digest.
    weights_type: str
    mtp: Backend | None  # The model's prediction head, if the settings ask for it.


def find_decoder(settings: EngineSettings) -> tuple[str, ModelFiles, Decoder]:
    """The model's name, files and config. Raises if it is unsupported or cannot be split."""
    if settings.model is None:
        raise SettingsError("a worker needs a model; give --model a hub id or a path")
    if settings.uses_external_engine:
        raise SettingsError(f"--engine {settings.engine} is for `baton serve` and for workers")
    if settings.engine_url or settings.engine_command:
        raise SettingsError("to use an external engine, say which it is: --engine vllm or llamacpp")
    Topology.of(settings)  # A bad split is refused before anything is downloaded.
    files = find_model(settings.model, settings.revision, weights=False)
    return settings.model, files, choose_decoder(settings, files)


def load_backend(
    settings: EngineSettings,
    files: ModelFiles,
    decoder: Decoder,
    num_token_ids: int,
    on_failure: ExitStack,
    on_progress: Callable[[float], object],
    cores: CoreShare | None = None,
) -> LoadedBackend:
    """It takes a share of the host's cores, unless it is given another model's `cores`."""
    name, layout, max_positions = str(settings.model), decoder.layout, decoder.max_positions
    num_token_ids = min(num_token_ids, decoder.vocab_size)
    spec = spec_for(settings, layout)
    check_pool = partial(capacity_of, settings, max_positions, spec=spec)
    is_on_gpu = bool(usable_gpus(settings))
    model_backend = partial(
        ModelBackend,
        num_token_ids=num_token_ids,
        max_positions=(is_on_gpu and settings.max_model_len) or max_positions,
        gpu_limits=StepLimits(max_seqs(settings), step_tokens(settings)) if is_on_gpu else None,
        suppressed_ids=read_suppressed_ids(files, num_token_ids),
    )

    backend: Backend
    model: Model
    pool: BlockMemory
    slot: HostSlot | None
    mtp = None
    if settings.engine == "mock":
        slot = HostSlot()
        on_failure.callback(slot.release)
        num_blocks = reserve_blocks(
            slot, settings, layout, max_positions, weight_bytes=0, spec=spec
        )
        capacity = check_pool(num_blocks)
        memory = KvMemory(layout, num_blocks)
        slot.keep_for(memory)
        backend = MockBackend(memory, num_token_ids, settings.mock_speedup)
        kernels, weights, weights_type, cores = KernelInfo("mock"), "mock", "none", None
    elif isinstance(decoder, TransformersDecoder):
        from baton.engine.loading.on_transformers import TransformersLoader  # It needs torch.

        folder = ModelFolder(find_model(name, settings.revision, weights=True).path)
        own = TransformersLoader(settings, decoder, cores)
        cores, slot, weights_type = own.cores, own.slot, own.weights_type
        if slot:
            on_failure.callback(slot.release)
        model, pool, weights = own.load(folder)
        kernels, capacity = own.kernels, check_pool(pool.num_blocks)
        ranks = RankGroup(layout, pool.num_blocks)
        expert_share = decoder.architecture.expert_share
        backend = model_backend(
            model, pool, ranks, synchronize=own.synchronize, expert_share=expert_share
        )
        on_progress(1)
    else:
        if not isinstance(files, GgufModel):
            files = find_model(name, settings.revision, weights=settings.reads_weights)
        processes = on_failure.enter_context(ExitStack())
        found = settings.replace(model=str(files.path))
        # Start the other ranks first: on a GPU, `Shard` blocks while it loads the weights.
        channels = gather_ranks(processes, found, Topology.of(settings))
        with_mtp = settings.speculative_config.method == "mtp"
        shard = Shard(settings, files, decoder.architecture, 0, on_progress, cores, with_mtp)
        loader, weights_type = shard.loader, shard.arithmetic
        kernels, cores, slot = loader.kernels, loader.cores, loader.slot
        if slot:
            on_failure.callback(slot.release)
        model, pool, weights = load_ranks(found, shard, channels, check_pool)
        capacity = check_pool(pool.num_blocks * shard.split.copies)
        ranks = RankGroup(layout, capacity.num_blocks, shard.split, channels, processes.close)
        expert_share = decoder.architecture.outline.expert_share
        backend = model_backend(
            model, pool, ranks, synchronize=loader.synchronize, expert_share=expert_share
        )
        # Other ranks would need each step's tokens from this one's device.
        backend.runs_ahead = kernels.name == "triton" and not channels
        if shard.mtp:
            mtp = shard.mtp.load_beside(backend)
        on_progress(1)
    return LoadedBackend(backend, kernels, capacity, slot, cores, weights, weights_type, mtp)
