"""From settings to an encoder that is ready to run."""

import logging
from dataclasses import dataclass

from baton.engine.loading.cores import share_cores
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
from baton.task_worker.encoders.ops import Ops
from baton.task_worker.encoders.weights import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LoadedEncoder:
    engine: EncoderEngine
    card: ModelCard
    text_files: TextFiles
    kernels: str


def examine_encoder(settings: EncoderSettings) -> tuple[EncoderSpec, TextFiles]:
    """Raises whatever can be refused without the weights."""
    if settings.model is None:
        raise SettingsError("a worker needs a model; give --model a hub id or a path")
    files = find_model(settings.model, settings.revision, weights=False)
    recipe = read_encoder_spec(files, settings.max_model_len)
    needed_bytes, memory_bytes = 4 * recipe.shape.num_weights, resources.memory_bytes()
    if needed_bytes > memory_bytes:
        raise ModelError(
            f"the weights take {needed_bytes / 1e9:,.1f} GB in float32, and this machine has "
            f"{memory_bytes / 1e9:,.1f} GB; choose a smaller model"
        )
    return recipe, load_text_files(files, tokenizer=settings.tokenizer)


def load_encoder(settings: EncoderSettings) -> LoadedEncoder:
    """Blocks until the weights are in memory."""
    recipe, text_files = examine_encoder(settings)
    assert settings.model
    weights = Weights(find_model(settings.model, settings.revision, weights=True))
    slot = HostSlot()
    with slot.planning_memory():
        slot.reserve(4 * recipe.shape.num_weights)
    cores = share_cores(slot, settings.threads)
    ops = _choose_ops(cores.most_threads)
    model = Bert(recipe, weights, ops, cores)
    slot.keep_for(model)
    # Workers that share a name must give the same vectors, and the pooling decides those too.
    digest = "/".join([weights.digest(), *recipe.pooling, recipe.activation])
    card = ModelCard(
        names=settings.served_model_name or default_names(settings.model),
        source=settings.model,
        max_model_len=recipe.max_tokens,
        vocab_size=recipe.shape.vocab_size,
        fingerprint=Fingerprint(digest, "float32", rope="none", kv_dtype="none", block_size=1),
        tokenizer=text_files.tokenizer_digest,
        layout="none",
        text=text_files.digest,
        encoder=recipe.card,
    )
    return LoadedEncoder(EncoderEngine(model, recipe), card, text_files, ops.name)


def _choose_ops(num_threads: int) -> Ops:
    """torch is faster, but the `cpu` image does without it."""
    try:  # Importing it takes seconds.
        from baton.task_worker.encoders.torch_ops import TorchOps
    except (ImportError, OSError) as error:
        log.info("computing with NumPy, since torch does not load (%s)", one_line(error))
        return NumpyOps(num_threads)
    return TorchOps(num_threads)
