"""Builds an `EncoderEngine` from settings."""

import logging
from dataclasses import dataclass

from baton.engine.loading.devices import KernelInfo
from baton.engine.loading.on_cpu import share_cores
from baton.engine.models.encoder import EncoderSpec, is_bert, read_encoder_spec
from baton.engine.models.pooled_decoder import PooledDecoderSpec, read_pooled_decoder
from baton.runtime.cards import Fingerprint, ModelCard
from baton.runtime.errors import ModelError, SettingsError, one_line
from baton.runtime.host import resources
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.locate import ModelFiles, default_names, find_model, is_on_disk
from baton.runtime.model_files.text_files import TextFiles, load_text_files
from baton.runtime.settings.commands import EncoderSettings
from baton.task_worker.encoders.bert import Bert
from baton.task_worker.encoders.decoder import PooledDecoder, decoder_bytes
from baton.task_worker.encoders.engine import EncoderEngine
from baton.task_worker.encoders.numpy_ops import NumpyOps

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LoadedEncoder:
    engine: EncoderEngine
    card: ModelCard
    text_files: TextFiles
    kernels: KernelInfo


@dataclass(frozen=True, slots=True)
class ExaminedEncoder:
    spec: EncoderSpec | PooledDecoderSpec
    text_files: TextFiles
    weight_bytes: int
    kv_bytes: int


def examine_encoder(settings: EncoderSettings) -> ExaminedEncoder:
    """Read the config and tokenizer, and make every check that needs no download of weights."""
    if settings.model is None:
        raise SettingsError("a worker needs a model; give --model a hub id or a path")
    if settings.runner == "generate":
        raise SettingsError(f"{settings.model} would embed or rerank; leave out --runner generate")
    if settings.load_format == "dummy":
        raise SettingsError("--load-format dummy is for models that generate; leave it out")
    files = find_model(settings.model, settings.revision, weights=False)
    spec: EncoderSpec | PooledDecoderSpec
    if is_bert(files):
        spec = read_encoder_spec(files, settings.max_model_len)
        weight_bytes, kv_bytes = spec.weight_bytes, 0
        needs, remedy = f"{_gb(weight_bytes)} in float32", "choose a smaller model"
    else:
        spec = read_pooled_decoder(files, settings.max_model_len)
        has_weights = spec.architecture.is_gguf or is_on_disk(settings.model)
        weight_bytes, kv_bytes = decoder_bytes(spec, files if has_weights else None)
        needs = f"{_gb(weight_bytes)}, the KV of {spec.max_tokens:,} tokens takes {_gb(kv_bytes)}"
        remedy = "lower --max-model-len, or choose a smaller or quantized model"
    if weight_bytes + kv_bytes > (host_bytes := resources.memory_bytes()):
        problem = f"the weights take {needs}, and this machine has {_gb(host_bytes)}"
        raise ModelError(f"{problem}; {remedy}")
    text_files = load_text_files(files, tokenizer=settings.tokenizer)
    return ExaminedEncoder(spec, text_files, weight_bytes, kv_bytes)


def load_encoder(settings: EncoderSettings) -> LoadedEncoder:
    """Blocks until the weights are in memory."""
    examined = examine_encoder(settings)
    spec, text_files = examined.spec, examined.text_files
    assert settings.model
    files = find_model(settings.model, settings.revision, weights=True)
    model: Bert | PooledDecoder
    if isinstance(spec, EncoderSpec):
        model, kernels = _load_bert(spec, files, settings.threads)
        parts, weights_type = [model.weights_digest, *spec.pooling, spec.activation], "float32"
    else:
        model = PooledDecoder(spec, files, settings)
        parts, weights_type = [model.weights_digest, *spec.pooling], model.weights_type
        kernels = model.kernels
    if kernels.warning:
        log.warning("%s", kernels.warning)
    card = ModelCard(
        names=settings.served_model_name or default_names(settings.model),
        source=settings.model,
        max_model_len=spec.max_tokens,
        vocab_size=spec.config.vocab_size,
        # Workers with one fingerprint must give the same vectors, so it covers the pooling too.
        fingerprint=Fingerprint("/".join(parts), weights_type, "none", "none", block_size=1),
        tokenizer=text_files.tokenizer_digest,
        layout="none",
        text=text_files.digest,
        encoder=spec.card,
    )
    return LoadedEncoder(EncoderEngine(model, card), card, text_files, kernels)


def _load_bert(
    spec: EncoderSpec, files: ModelFiles, threads: int | None
) -> tuple[Bert, KernelInfo]:
    slot = HostSlot()
    with slot.planning_memory():
        slot.reserve(spec.weight_bytes)
    cores = share_cores(slot, threads)
    ops = _choose_ops(cores.max_threads)
    model = Bert(spec, files, ops, cores)
    slot.keep_for(model)
    return model, KernelInfo(ops.name)


def _gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:,.1f} GB"


def _choose_ops(num_threads: int) -> NumpyOps:
    """Use torch where it is installed, because it is faster than NumPy."""
    try:  # Importing it takes seconds.
        from baton.task_worker.encoders.torch_ops import TorchOps
    except (ImportError, OSError) as error:
        log.info("computing with NumPy, since torch does not load (%s)", one_line(error))
        return NumpyOps(num_threads)
    return TorchOps(num_threads)
