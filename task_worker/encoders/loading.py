"""Builds an `EncoderEngine` from settings."""

import logging
from dataclasses import dataclass

from baton.engine.loading.on_cpu import share_cores
from baton.engine.models.encoder import EncoderSpec, read_encoder_spec
from baton.runtime.cards import Fingerprint, ModelCard
from baton.runtime.errors import ModelError, SettingsError, one_line
from baton.runtime.host import resources
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.locate import default_names, find_model
from baton.runtime.model_files.text_files import TextFiles, load_text_files
from baton.runtime.settings.commands import EncoderSettings
from baton.task_worker.encoders.bert import Bert
from baton.task_worker.encoders.engine import EncoderEngine
from baton.task_worker.encoders.numpy_ops import NumpyOps

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LoadedEncoder:
    engine: EncoderEngine
    card: ModelCard
    text_files: TextFiles
    kernels: str


def examine_encoder(settings: EncoderSettings) -> tuple[EncoderSpec, TextFiles]:
    """Read the config and tokenizer, and make every check that needs no weights."""
    if settings.model is None:
        raise SettingsError("a worker needs a model; give --model a hub id or a path")
    files = find_model(settings.model, settings.revision, weights=False)
    spec = read_encoder_spec(files, settings.max_model_len)
    needed_bytes, memory_bytes = 4 * spec.config.num_weights, resources.memory_bytes()
    if needed_bytes > memory_bytes:
        raise ModelError(
            f"the weights take {needed_bytes / 1e9:,.1f} GB in float32, and this machine has "
            f"{memory_bytes / 1e9:,.1f} GB; choose a smaller model"
        )
    return spec, load_text_files(files, tokenizer=settings.tokenizer)


def load_encoder(settings: EncoderSettings) -> LoadedEncoder:
    """Blocks until the weights are in memory."""
    spec, text_files = examine_encoder(settings)
    assert settings.model
    files = find_model(settings.model, settings.revision, weights=True)
    slot = HostSlot()
    with slot.planning_memory():
        slot.reserve(4 * spec.config.num_weights)
    cores = share_cores(slot, settings.threads)
    ops = _choose_ops(cores.max_threads)
    model = Bert(spec, files, ops, cores)
    slot.keep_for(model)
    # Workers with one fingerprint must give the same vectors, so it covers the pooling too.
    digest = "/".join([model.weights_digest, *spec.pooling, spec.activation])
    card = ModelCard(
        names=settings.served_model_name or default_names(settings.model),
        source=settings.model,
        max_model_len=spec.max_tokens,
        vocab_size=spec.config.vocab_size,
        fingerprint=Fingerprint(digest, "float32", rope="none", kv_dtype="none", block_size=1),
        tokenizer=text_files.tokenizer_digest,
        layout="none",
        text=text_files.digest,
        encoder=spec.card,
    )
    return LoadedEncoder(EncoderEngine(model, spec), card, text_files, ops.name)


def _choose_ops(num_threads: int) -> NumpyOps:
    """Use torch where it is installed, because it is faster than NumPy."""
    try:  # Importing it takes seconds.
        from baton.task_worker.encoders.torch_ops import TorchOps
    except (ImportError, OSError) as error:
        log.info("computing with NumPy, since torch does not load (%s)", one_line(error))
        return NumpyOps(num_threads)
    return TorchOps(num_threads)
