"""Builds a `BuiltinEngine` from settings: its model, and its proposers."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from baton.engine.backend import Backend
from baton.engine.builtin import BuiltinEngine
from baton.engine.loading.backends import LoadedBackend, find_decoder, load_backend
from baton.engine.loading.choice import Decoder, NativeDecoder
from baton.engine.loading.devices import KernelInfo, max_seqs, step_tokens, usable_gpus
from baton.engine.loading.shard import digest
from baton.engine.loading.sizing import Capacity
from baton.engine.loading.speculation import find_draft, make_speculator, mtp_proposer
from baton.runtime.cards import Fingerprint, ModelCard
from baton.runtime.errors import SettingsError
from baton.runtime.grammars import Grammars
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.locate import default_names
from baton.runtime.model_files.overrides import load_served_text
from baton.runtime.model_files.text_files import TextFiles
from baton.runtime.settings.commands import EngineSettings
from baton.runtime.timing import StepWork


@dataclass(frozen=True, slots=True)
class Calibration:
    """What a worker timed as it started. Its replacement starts sooner by reusing it."""

    subject: str  # A digest of the weights and kernels that were timed.
    step_times: list[tuple[StepWork, float]]


@dataclass(frozen=True, slots=True)
class LoadedEngine:
    engine: BuiltinEngine
    backend: Backend
    text_files: TextFiles
    kernels: KernelInfo
    capacity: Capacity
    slot: HostSlot | None  # None on a GPU.
    calibration: Calibration


def load_engine(
    settings: EngineSettings,
    on_progress: Callable[[float], object],
    earlier: Calibration | None = None,
) -> LoadedEngine:
    """Block until the weights are in memory. Bad settings are refused before any are read.

    The processes of other ranks end when the engine's `run` does, or with this process.
    """
    name, files, decoder = find_decoder(settings)
    if settings.node_rank > 0:
        raise SettingsError("only --node-rank 0 has an engine; run `baton decode-worker` here")
    text_files = load_served_text(files, settings)
    draft = find_draft(settings, text_files)

    with ExitStack() as on_failure:
        # On a GPU the pool takes all the memory that is left, so a draft has to load first.
        proposer = None
        if draft and usable_gpus(settings):
            proposer = draft.load(on_failure, decoder.vocab_size)
        num_token_ids = text_files.num_token_ids
        loaded = load_backend(settings, files, decoder, num_token_ids, on_failure, on_progress)
        if draft and not proposer:
            proposer = draft.load(on_failure, decoder.vocab_size, loaded.cores)
        if loaded.mtp:
            proposer = mtp_proposer(settings, decoder, loaded.mtp)
        card = ModelCard(
            names=settings.served_model_name or default_names(name),
            source=name,
            max_model_len=loaded.capacity.max_model_len,
            vocab_size=decoder.vocab_size,
            fingerprint=_fingerprint(decoder, loaded),
            tokenizer=text_files.tokenizer_digest,
            layout=decoder.layout.signature,
            text=text_files.digest,
            window_size=decoder.layout.window_size,
            has_state=bool(decoder.layout.states),
        )
        subject, step_times = digest(card.fingerprint, loaded.kernels), None
        # On other kernels, the calibration steps are also a warm-up.
        if earlier and earlier.subject == subject and loaded.kernels.name == "native":
            step_times = earlier.step_times
        engine = BuiltinEngine(
            loaded.backend,
            card,
            Grammars(text_files),
            max_seqs(settings),
            step_tokens(settings),
            loaded.cores,
            make_speculator(settings, proposer),
            step_times,
        )
        on_failure.pop_all()
    calibration = Calibration(subject, engine.step_times)
    return LoadedEngine(
        engine,
        loaded.backend,
        text_files,
        loaded.kernels,
        loaded.capacity,
        loaded.slot,
        calibration,
    )


def _fingerprint(decoder: Decoder, loaded: LoadedBackend) -> Fingerprint:
    rope = "transformers"  # There, the digest of the weights covers the whole config.
    layout, kv_type = decoder.layout, decoder.layout.dtype
    if isinstance(decoder, NativeDecoder):
        rope = digest(decoder.architecture.outline.rope_tables)
        if not layout.has_transposed_keys:  # A GPU must not restore a CPU's blocks from a disk.
            kv_type += " by position"
    return Fingerprint(loaded.weights, loaded.weights_type, rope, kv_type, layout.block_size)
