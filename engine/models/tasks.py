"""Detects a model that is not meant to generate, although its architecture could.

The signs are the head in `architectures`, sentence-transformers' `modules.json`, GGUF's
`pooling_type` and labels, and attention that is not causal. `encoder.py` covers the BERT family,
and `pooled_decoder.py` the decoders that embed.
"""

from collections.abc import Mapping
from typing import Any

from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import with_prefix
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles

# Keyed by the suffix of the name in `architectures`.
_HEADS = {
    "ForSequenceClassification": "classifies or scores texts",
    "ForTokenClassification": "labels tokens",
    "ForQuestionAnswering": "finds answers in a text",
    "ForMultipleChoice": "chooses among texts",
    "ForNextSentencePrediction": "judges pairs of sentences",
    "RewardModel": "scores replies",
    "ColBERT": "gives a vector for each token",
}
_GGUF_NO_POOLING, _GGUF_RANK_POOLING = (None, -1, 0), 4


def head_task(architecture: str) -> str | None:
    """What a class such as `BertForQuestionAnswering` does, or None if it has no such head."""
    return next((task for end, task in _HEADS.items() if architecture.endswith(end)), None)


def states_pooling(files: ModelFiles) -> bool:
    if isinstance(files, GgufModel):
        return gguf_pooling_type(files) not in _GGUF_NO_POOLING
    return bool((files.text("modules.json") or "").strip("[] \t\n"))


def gguf_pooling_type(model: GgufModel) -> object:
    return model.metadata.get(f"{model.metadata.get('general.architecture')}.pooling_type")


def other_task(files: ModelFiles) -> str | None:
    """Why a decoder can neither generate nor embed, in words that follow the model's name."""
    return _gguf_task(files) if isinstance(files, GgufModel) else _folder_task(files)


def require_generator(files: ModelFiles) -> None:
    """Raise for a model with another task. It would load like its base model, and write noise."""
    if task := other_task(files):
        raise ModelError(
            f"{files.path} {task}, and does not generate text; choose a model that generates, "
            "or a BERT, RoBERTa or XLM-RoBERTa folder for embeddings and reranking"
        )
    if states_pooling(files):
        sign = "it has modules.json"
        if isinstance(files, GgufModel):
            sign = f"its pooling_type is {gguf_pooling_type(files)!r:.20}"
        raise ModelError(
            f"{files.path} embeds or reranks ({sign}), and does not generate text; "
            "run it on Baton's own engine, with `baton serve MODEL` or `baton embed-worker`"
        )


def _gguf_task(model: GgufModel) -> str | None:
    values = with_prefix(model.metadata, f"{model.metadata.get('general.architecture')}.")
    if gguf_pooling_type(model) == _GGUF_RANK_POOLING:
        return f"is a reranker (its pooling_type is {_GGUF_RANK_POOLING})"
    if values.get("classifier.output_labels"):
        return "is a classifier (it has classifier.output_labels)"
    if not values.get("attention.causal", True):
        return "attends in both directions (its attention.causal is false)"
    if model.metadata.get("general.type") == "adapter":
        return "is an adapter for another model (by its general.type)"
    return None


def _folder_task(folder: ModelFolder) -> str | None:
    config = folder.json("config.json")
    if task := _stated_head(config):
        return task
    if folder.json("embedding_config.json").get("pooling") and not states_pooling(folder):
        return "is an embedding model (its embedding_config.json sets pooling) with no modules.json"
    if isinstance(text := config.get("text_config"), dict):
        config |= {key: value for key, value in text.items() if value is not None}
    if not config.get("is_causal", True):
        return "attends in both directions (its config.json turns is_causal off)"
    # Gemma's value "vision" applies only to images.
    if config.get("use_bidirectional_attention") in (True, "all"):
        return "attends in both directions (its config.json sets use_bidirectional_attention)"
    return None


def _stated_head(config: Mapping[str, Any]) -> str | None:
    named = config.get("architectures")
    name = str(named[0] if named and isinstance(named, list) else named)
    return (task := head_task(name)) and f"{task} (it is a {name:.80})"
