"""Chooses what runs a model: one of Baton's families, or else transformers' own code."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from baton.engine.loading.sizing import for_kernels, layout_for, plan_layout
from baton.engine.models.architecture import Architecture, read_architecture
from baton.engine.models.dummy_weights import dummy_dtype
from baton.engine.models.encoder import refuse_encoder
from baton.engine.models.mtp import may_have_mtp
from baton.engine.models.tasks import require_generator
from baton.engine.ranks.topology import Topology
from baton.kernels.layout import KvLayout
from baton.runtime.errors import SettingsError, SetupError, UnsupportedModel, one_line
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.locate import ModelFiles
from baton.runtime.model_files.overrides import with_hf_overrides
from baton.runtime.settings.commands import EngineSettings
from baton.runtime.settings.speculation import WITHOUT_MTP

if TYPE_CHECKING:
    from baton.engine.transformers_backend.architecture import TransformersArchitecture

_OUTSIDE_ENGINES = "an external engine may run it (--engine vllm or llamacpp)"


@dataclass(frozen=True, slots=True)
class NativeDecoder:
    architecture: Architecture
    layout: KvLayout
    vocab_size: int
    max_positions: int


@dataclass(frozen=True, slots=True)
class TransformersDecoder:
    architecture: "TransformersArchitecture"
    layout: KvLayout
    vocab_size: int
    max_positions: int
    reason: str  # Why it is not on the native path.

    @property
    def notice(self) -> str:
        return f"on the slower transformers back end, because {self.reason}"


Decoder = NativeDecoder | TransformersDecoder


def choose_decoder(settings: EngineSettings, files: ModelFiles) -> Decoder:
    """Reads no weights. Raises if neither path can run the model with these settings."""
    if settings.runner == "pooling":
        raise SettingsError("--runner pooling is for `baton serve` and `baton embed-worker`")
    files = with_hf_overrides(files, settings.hf_overrides)
    refuse_encoder(files)
    require_generator(files)
    _check_quantization(settings.quantization, files)
    if settings.load_format == "dummy":
        dummy_dtype(files, settings.dtype)
        if settings.speculative_config.method == "mtp":
            raise SettingsError(f"--load-format dummy makes no prediction head; {WITHOUT_MTP}")
    if settings.model_impl == "transformers":
        return _on_transformers(settings, files, None)
    try:
        architecture = read_architecture(files, settings.max_model_len)
    except UnsupportedModel as error:
        if not isinstance(files, ModelFolder):
            raise UnsupportedModel(f"{error}; {_OUTSIDE_ENGINES}") from error
        if settings.model_impl == "baton":
            raise UnsupportedModel(f"{error}, or leave --model-impl on auto") from error
        return _on_transformers(settings, files, error)
    if settings.speculative_config.method == "mtp" and not may_have_mtp(architecture):
        raise SettingsError(
            "the method mtp needs the prediction head of Qwen3.5, Qwen3.6 or Qwen3-Next, but this "
            f"model is {architecture.family.model_type}; {WITHOUT_MTP}"
        )
    Topology.of(settings).check(architecture.outline)
    config = architecture.config
    layout = layout_for(settings, architecture.outline, config.max_positions)
    return NativeDecoder(
        architecture, for_kernels(settings, layout), config.vocab_size, config.max_positions
    )


def _check_quantization(asked: str, files: ModelFiles) -> None:
    """Baton quantizes only to int8, so any other method must be that of the checkpoint."""
    if asked in ("none", "int8"):
        return
    stored = "gguf"
    if isinstance(files, ModelFolder):
        config = files.json("config.json").get("quantization_config")
        stored = str(config.get("quant_method")) if isinstance(config, dict) else "not quantized"
    if stored != asked:
        raise SettingsError(
            f"--quantization is {asked}, but the weights are {stored:.80}; leave it out, choose a "
            f"checkpoint that is {asked}, or give int8 to quantize the weights as they load"
        )


def _on_transformers(
    settings: EngineSettings, files: ModelFiles, native_error: UnsupportedModel | None
) -> TransformersDecoder:
    if not isinstance(files, ModelFolder):
        raise SettingsError(
            f"{files.path} is a GGUF file, which the transformers back end does not read; "
            "leave --model-impl on auto, or give the model in Hugging Face's format"
        )
    reason = "--model-impl says so"
    if native_error:  # What follows its semicolon is a remedy.
        reason = f"on the native path {str(native_error).partition('; ')[0]}"
    try:
        from baton.engine.transformers_backend.architecture import examine_model
    except (ImportError, OSError) as error:
        raise SetupError(
            f"this model needs torch and transformers, because {reason}, and they do not load "
            f"({one_line(error)}); install them with `make torch` in a clone, or with "
            "`pip install torch 'transformers>=5.27'`. In Docker, use the image `nvidia`, which "
            "also runs on a CPU: `WORKER_IMAGE=nvidia docker compose up --build`"
        ) from error
    try:
        found = examine_model(files)
    except UnsupportedModel as error:
        problem = f"the transformers back end cannot run this model: {error}"
        if native_error:
            raise UnsupportedModel(f"{problem}, and {reason}; {_OUTSIDE_ENGINES}") from error
        remedy = f"leave --model-impl on auto, or {_OUTSIDE_ENGINES}"
        raise UnsupportedModel(f"{problem}; {remedy}") from error
    if flag := _native_only_flag(settings):
        raise SettingsError(
            f"this model runs on the transformers back end, because {reason}, and that does not "
            f"support {flag}; leave it out"
        )
    layout = plan_layout(settings, tuple(layer.kv for layer in found.layers))
    layout = replace(layout, has_transposed_keys=False)
    return TransformersDecoder(found, layout, found.vocab_size, found.max_positions, reason)


def _native_only_flag(settings: EngineSettings) -> str | None:
    given = {
        "--tensor-parallel-size": settings.tensor_parallel_size > 1,
        "--pipeline-parallel-size": settings.pipeline_parallel_size > 1,
        "--kv-cache-distributed-size": Topology.of(settings).split.copies > 1,
        "--quantization": settings.quantization == "int8",
        "--load-format dummy": settings.load_format == "dummy",
        "--hf-overrides": bool(settings.hf_overrides),
        "--kv-cache-dtype int8": settings.kv_cache_dtype == "int8",
        f"--kernels {settings.kernels}": settings.kernels in ("native", "triton"),
        "--instruction-set": settings.instruction_set != "auto",
        "the method mtp in --speculative-config": settings.speculative_config.method == "mtp",
    }
    return next((flag for flag, is_given in given.items() if is_given), None)
