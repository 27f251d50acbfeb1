"""Builds a `BuiltinEngine` from settings: finds the model, sizes the pool, loads the weights."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from baton.engine.backend import Backend
from baton.engine.builtin import BuiltinEngine
from baton.engine.loading.choice import Decoder, NativeDecoder, TransformersDecoder, choose_decoder
from baton.engine.loading.devices import KernelInfo, step_tokens
from baton.engine.loading.shard import Shard, digest
from baton.engine.loading.sizing import Capacity, capacity_of, reserve_blocks
from baton.engine.mock import MockBackend
from baton.engine.model_backend import ModelBackend
from baton.engine.ranks.leader import load_ranks
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.ranks.rendezvous import gather_ranks
from baton.engine.ranks.topology import Topology
from baton.kernels.layout import BlockMemory, KvMemory
from baton.kernels.model import Model
from baton.runtime.cards import Fingerprint, ModelCard
from baton.runtime.errors import SettingsError
from baton.runtime.grammars import Grammars
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles, default_names, find_model
from baton.runtime.model_files.text_files import TextFiles, load_text_files, read_suppressed_ids
from baton.runtime.settings.commands import EngineSettings


@dataclass(frozen=True, slots=True)
class LoadedEngine:
    engine: BuiltinEngine
    backend: Backend
    text_files: TextFiles
    kernels: KernelInfo
    capacity: Capacity
    slot: HostSlot | None  # None on a GPU.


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


def load_engine(settings: EngineSettings, on_progress: Callable[[float], object]) -> LoadedEngine:
    """Block until the weights are in memory. Bad settings are refused before any are read.

    The processes of other ranks end when the engine's `run` does, or with this process.
    """
    name, files, decoder = find_decoder(settings)
    if settings.node_rank > 0:
        raise SettingsError("only --node-rank 0 has an engine; run `baton decode-worker` here")
    text_files = load_text_files(files, settings.chat_template, settings.tokenizer)
    layout, vocab_size, max_positions = decoder.layout, decoder.vocab_size, decoder.max_positions
    rope = "transformers"  # There, the digest of the weights covers the whole config.
    if isinstance(decoder, NativeDecoder):
        rope = digest(decoder.architecture.outline.rope_tables)
    num_token_ids = min(text_files.num_token_ids, vocab_size)
    model_backend = partial(
        ModelBackend,
        num_token_ids=num_token_ids,
        max_positions=max_positions,
        suppressed_ids=read_suppressed_ids(files, num_token_ids),
    )

    backend: Backend
    model: Model
    pool: BlockMemory
    slot: HostSlot | None
    with ExitStack() as on_failure:
        if settings.engine == "mock":
            slot = HostSlot()
            on_failure.callback(slot.release)
            num_blocks = reserve_blocks(slot, settings, layout, max_positions, weight_bytes=0)
            capacity = capacity_of(settings, max_positions, num_blocks)
            memory = KvMemory(layout, num_blocks)
            slot.keep_for(memory)
            backend = MockBackend(memory, num_token_ids, settings.mock_speedup)
            kernels, weights, weights_type, cores = KernelInfo("mock"), "mock", "none", None
        elif isinstance(decoder, TransformersDecoder):
            from baton.engine.loading.on_transformers import TransformersLoader  # It needs torch.

            folder = ModelFolder(find_model(name, settings.revision, weights=True).path)
            own = TransformersLoader(settings, decoder)
            kernels, cores, slot, weights_type = own.kernels, own.cores, own.slot, own.weights_type
            if slot:
                on_failure.callback(slot.release)
            model, pool, weights = own.load(folder)
            capacity = capacity_of(settings, max_positions, pool.num_blocks)
            ranks = RankGroup(layout, pool.num_blocks)
            expert_share = decoder.architecture.expert_share
            backend = model_backend(
                model, pool, ranks, synchronize=own.synchronize, expert_share=expert_share
            )
            on_progress(1)
        else:
            if not isinstance(files, GgufModel):
                files = find_model(name, settings.revision, weights=True)
            processes = on_failure.enter_context(ExitStack())
            found = settings.replace(model=str(files.path))
            # Start the other ranks first: on a GPU, `Shard` blocks while it loads the weights.
            channels = gather_ranks(processes, found, Topology.of(settings))
            shard = Shard(settings, files, decoder.architecture, rank=0, on_progress=on_progress)
            loader, weights_type = shard.loader, shard.weights_type
            kernels, cores, slot = loader.kernels, loader.cores, loader.slot
            if slot:
                on_failure.callback(slot.release)
            check_pool = partial(capacity_of, settings, max_positions)
            model, pool, weights = load_ranks(found, shard, channels, check_pool)
            capacity = check_pool(pool.num_blocks * shard.split.copies)
            ranks = RankGroup(layout, capacity.num_blocks, shard.split, channels, processes.close)
            expert_share = decoder.architecture.outline.expert_share
            backend = model_backend(
                model, pool, ranks, synchronize=loader.synchronize, expert_share=expert_share
            )
            on_progress(1)

        card = ModelCard(
            names=settings.served_model_name or default_names(name),
            source=name,
            max_model_len=capacity.max_model_len,
            vocab_size=vocab_size,
            fingerprint=Fingerprint(weights, weights_type, rope, layout.dtype, layout.block_size),
            tokenizer=text_files.tokenizer_digest,
            layout=layout.signature,
            text=text_files.digest,
        )
        limits = settings.max_num_seqs, step_tokens(settings)
        engine = BuiltinEngine(backend, card, Grammars(text_files), *limits, cores)
        on_failure.pop_all()
    return LoadedEngine(engine, backend, text_files, kernels, capacity, slot)
