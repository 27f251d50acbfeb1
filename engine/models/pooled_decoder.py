"""Reads a decoder that embeds, such as Qwen3-Embedding: a family with a pooling as its head."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from baton.engine.models import encoder
from baton.engine.models.architecture import Architecture, read_decoder
from baton.engine.models.families import FAMILIES
from baton.engine.models.family import Config
from baton.engine.models.sentence_files import (
    TEXT_CONFIG,
    Pooling,
    SentenceFiles,
    choose_max_tokens,
)
from baton.engine.models.tasks import gguf_pooling_type, other_task, states_pooling
from baton.runtime.cards import EncoderCard
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import parse_config
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles

# A text's KV must fit in memory, and a full context of these models would take about 8 GB.
# The limit does not depend on the host, so that every worker truncates a text alike.
_DEFAULT_MAX_TOKENS = 8192
_GGUF_POOLINGS: dict[str, Pooling] = {"1": "mean", "2": "cls", "3": "lasttoken"}
# The arguments that sentence-transformers may pass on to transformers with no change in the result.
_HARMLESS = {"padding_side", "dtype", "torch_dtype", "attn_implementation", "use_cache"}


class _Inputs(BaseModel):
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[str, Any] = {}


@dataclass(frozen=True, slots=True)
class PooledDecoderSpec:
    architecture: Architecture  # Its program's output is the final hidden state.
    card: EncoderCard
    max_tokens: int
    pooling: tuple[Pooling, ...]

    @property
    def config(self) -> Config:
        return self.architecture.config


def read_pooled_decoder(files: ModelFiles, max_model_len: int | None) -> PooledDecoderSpec:
    _require_embedding_decoder(files)
    architecture = read_decoder(files, max_model_len, has_head=False)
    assert architecture.outline.output
    width, default = architecture.outline.output.width, float(_DEFAULT_MAX_TOKENS)
    if isinstance(files, GgufModel):
        # A GGUF file does not say whether to normalize. llama-server does so by default.
        pooling, card = _gguf_pooling(files), EncoderCard("embed", width, True, False, "")
    else:
        sentence = SentenceFiles(files)
        _refuse_other_inputs(files)
        pooling, default = sentence.pooling(), min(default, sentence.stated_max_tokens())
        card = sentence.embedding_card(len(pooling) * width)
    if "cls" in pooling:
        raise ModelError(
            f"{files.path} has cls pooling, but a decoder's first token sees no other; "
            "choose a model with last-token or mean pooling"
        )
    max_tokens = choose_max_tokens(architecture.config.max_positions, max_model_len, default)
    return PooledDecoderSpec(architecture, card, max_tokens, pooling)


def _require_embedding_decoder(files: ModelFiles) -> None:
    bert = " or ".join(encoder.FAMILIES)
    if isinstance(files, ModelFolder):
        config, types = files.json("config.json"), [family.model_type for family in FAMILIES]
        wrappers = [name for family in FAMILIES for name in family.multimodal_types]
        if (model_type := str(config.get("model_type"))) not in types + wrappers:
            raise ModelError(
                f"an embed worker runs encoders of type {bert}, not {model_type:.80}; "
                f"choose one of those, or a decoder of type {', '.join(dict.fromkeys(types))}"
            )
        # Such code keeps the family's names, but often makes the attention bidirectional.
        if isinstance(classes := config.get("auto_map"), dict) and "AutoModel" in classes:
            raise ModelError(
                f"{files.path} has its own code (auto_map in config.json), which Baton does not "
                f"run; remove auto_map if that code computes what transformers' {model_type} does"
            )
    if task := other_task(files):
        raise ModelError(
            f"{files.path} {task}, which is not supported; choose a causal embedding model, "
            f"or the folder of an embedding model or reranker of type {bert}"
        )
    if not states_pooling(files):
        sign = "pooling_type" if isinstance(files, GgufModel) else "modules.json"
        raise ModelError(
            f"{files.path} has no {sign} to say how it embeds; "
            "for a model that generates, use `baton serve MODEL` or `baton decode-worker`"
        )


def _gguf_pooling(model: GgufModel) -> tuple[Pooling, ...]:
    if (number := repr(gguf_pooling_type(model))) not in _GGUF_POOLINGS:
        problem = f"{model.path} has pooling_type {number:.20}"
        raise ModelError(f"{problem}; choose a file with 3 (last token) or 1 (mean)")
    return (_GGUF_POOLINGS[number],)


def _refuse_other_inputs(folder: ModelFolder) -> None:
    """With these options sentence-transformers would run other tokens, or another model."""
    values = folder.json(TEXT_CONFIG)
    if "message" in parse_config(_Inputs, values, TEXT_CONFIG).modality_config:
        raise ModelError(
            f"{TEXT_CONFIG} puts texts in the chat template (modality_config has message), which "
            "is not supported; remove that entry, and apply the template in the client"
        )
    for key, arguments in values.items():
        is_passed_on = key.endswith(("_args", "_kwargs")) and isinstance(arguments, dict)
        if is_passed_on and (names := sorted(arguments.keys() - _HARMLESS)):
            raise ModelError(
                f"{TEXT_CONFIG} has {names[0]:.80} in {key:.80}, which is not supported; "
                "move it to config.json or tokenizer_config.json"
            )
