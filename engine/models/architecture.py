"""`read_architecture`, which finds a model's family and checks its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.engine.formats.checkpoint import Checkpoint, QuantMethod, read_quant_method
from baton.engine.models.dummy_weights import DummyWeights, dummy_layout
from baton.engine.models.encoder import refuse_encoder
from baton.engine.models.families import FAMILIES
from baton.engine.models.family import Config, Family
from baton.engine.models.gguf import gguf_config, header_values
from baton.engine.models.net import Draft, Net
from baton.engine.models.tasks import require_generator
from baton.engine.models.weights import HEAD, FolderWeights, GgufWeights, NoWeights, Weights
from baton.kernels.dtypes import DTYPES
from baton.kernels.program import Program
from baton.runtime.errors import ModelError, UnsupportedModel
from baton.runtime.model_files.config import parse_config
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles

# Where multimodal checkpoints keep the text model, in old and new releases of transformers.
_TEXT_BASES = "language_model.model.", "model.language_model."
_GGUF_ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"


@dataclass(frozen=True, slots=True)
class Architecture:
    family: Family
    config: Config
    outline: Program  # The program with no weights, which gives its shapes and caches.
    is_gguf: bool
    is_multimodal: bool
    quant_method: QuantMethod | None
    has_head: bool = True  # Without it, the program's output is the final hidden state.

    @property
    def num_weights(self) -> int:
        """The number of parameters, ignoring biases and norms."""
        return sum(matrix.shape[0] * matrix.shape[1] for matrix in self.outline.matrices())

    def program(self, checkpoint: Checkpoint) -> Program:
        """Find the weights, and check each tensor's name, shape and dtype against the config."""
        family, names, within = self.family, list(checkpoint.tensors), ""
        weights: FolderWeights
        if self.is_gguf and family.gguf:
            weights = GgufWeights(checkpoint, family.gguf.names, family.gguf.permutes_rope)
        else:
            bases = _TEXT_BASES + family.bases
            base = next((b for b in bases if any(name.startswith(b) for name in names)), "")
            weights = FolderWeights(checkpoint, base)
            if f"language_model.{HEAD}.weight" in names:
                weights = FolderWeights(checkpoint, base, f"language_model.{HEAD}")
            within = base * self.is_multimodal
        program = _build(family, self.config, weights, self.has_head)
        skips_head = self.config.tie_word_embeddings or not self.has_head
        head = (f"{weights.stored_name(HEAD)}.weight",) * skips_head
        checkpoint.tensors.ignore(*(n for n in names if n.startswith(self.config.unused_prefixes)))
        checkpoint.tensors.require_all_found(family.unused + _GGUF_ROPE_TENSORS + head, within)
        if not self.is_gguf:
            self._refuse_undeclared_biases(checkpoint, within)
        return program

    def dummy_program(self, dtype: str, keeps_fp8: bool = False) -> Program:
        weights = DummyWeights(self.config, dtype, dummy_layout(self.quant_method, keeps_fp8))
        return _build(self.family, self.config, weights, self.has_head)

    def _refuse_undeclared_biases(self, checkpoint: Checkpoint, within: str) -> None:
        """transformers would drop them. Zeros are harmless, and some GPTQ tools save them."""
        for name in checkpoint.tensors:
            module, _, kind = name.rpartition(".")
            if kind != "bias" or not name.startswith(within) or self.config.declares_bias(module):
                continue
            if name.startswith(self.config.unused_prefixes):
                continue
            if (bias := checkpoint.tensors.find(name, None, DTYPES)).whole().any():
                raise ModelError(
                    f"{self.config.source} declares no bias, but {bias.file} has {name}; "
                    "use the config that came with these weights"
                )


def read_architecture(model: ModelFiles, max_model_len: int | None = None) -> Architecture:
    """Raises `UnsupportedModel` if no family implements the model, or one of its options."""
    refuse_encoder(model)
    require_generator(model)
    return read_decoder(model, max_model_len, has_head=True)


def read_decoder(model: ModelFiles, max_model_len: int | None, has_head: bool) -> Architecture:
    """As `read_architecture`, for a caller that has checked the model's task."""
    if isinstance(model, GgufModel):
        family = _gguf_family(model)
        values, source, quant_method = gguf_config(model, family), str(model.path), None
        is_multimodal = False
    else:
        # A null sliding_window differs from an absent one.
        whole, source = model.json("config.json", keeps_nulls=True), "config.json"
        family, quant_method = _folder_family(whole, has_head), read_quant_method(whole)
        is_multimodal = whole.get("model_type") in family.multimodal_types
        values = _text_config(whole) if is_multimodal else dict(whole)
    # transformers lets any config override its own keys layer by layer.
    if values.get("per_layer_config") and "per_layer_config" not in family.config.model_fields:
        raise UnsupportedModel(f"{source} has per_layer_config, which this family does not support")
    values |= {"source": source, "max_model_len": max_model_len}
    config = parse_config(family.config, values, source)
    outline, is_gguf = _build(family, config, NoWeights(), has_head), isinstance(model, GgufModel)
    if not outline.kv_layers:
        raise UnsupportedModel(
            f"{source} has no attention layer, and a model without KV is not supported; "
            "choose a model with at least one"
        )
    return Architecture(family, config, outline, is_gguf, is_multimodal, quant_method, has_head)


def _build(family: Family, config: Config, weights: Weights, has_head: bool) -> Program:
    draft = Draft(config.source, has_head)
    output = family.build(config, Net(weights, draft))
    return Program.of(draft.ops, output)


def _folder_family(config: Mapping[str, Any], has_head: bool) -> Family:
    text = config.get("text_config")
    text_type = text.get("model_type") if isinstance(text, dict) else None
    named = config.get("architectures") or config.get("model_type") or "(unnamed)"
    name = str(named[0] if isinstance(named, list) else named)
    for family in FAMILIES:
        is_wrapped = config.get("model_type") in family.multimodal_types
        if is_wrapped and text_type in (None, family.model_type):
            return family
        if name in (*family.architectures, family.model_type):
            return family
        # transformers names a headless class after its type, as Qwen3MoeModel for qwen3_moe.
        headless = f"{family.model_type}model".replace("_", "")
        if not has_head and name.lower().replace("_", "") == headless:
            return family
    raise UnsupportedModel(
        f"the architecture {name:.80} is not supported; choose a model that is "
        + " or ".join(family.architectures[0] for family in FAMILIES)
    )


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(text := config.get("text_config"), dict):
        raise ModelError("config.json lacks text_config")
    tying = {key: config[key] for key in ("tie_word_embeddings",) if config.get(key) is not None}
    return text | tying


def _gguf_family(model: GgufModel) -> Family:
    """Of the families that share an architecture, the last whose marker the header has."""
    kind, values = str(model.metadata.get("general.architecture")), header_values(model)
    spellings = [(family, family.gguf) for family in FAMILIES if family.gguf]
    for family, spelling in reversed(spellings):
        if spelling.architecture == kind and (not spelling.marker or values.get(spelling.marker)):
            return family
    known = dict.fromkeys(spelling.architecture for _, spelling in spellings)
    raise UnsupportedModel(
        f"the architecture {kind!r:.80} of {model.path} is not supported; "
        f"choose a GGUF file that is {' or '.join(known)}"
    )
