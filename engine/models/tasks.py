"""Detects a model that is not meant to generate, although its architecture could.

The signs are the head in `architectures`, sentence-transformers' `modules.json`, GGUF's
`pooling_type` and labels, and attention that is not causal. `encoder.py` covers the BERT family.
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


def require_generator(files: ModelFiles) -> None:
    """Raise for a model with another task. It would load like its base model, and write noise."""
    task = _gguf_task(files) if isinstance(files, GgufModel) else _folder_task(files)
    if task:
        raise ModelError(
            f"{files.path} {task}, and does not generate text; choose a model that generates, "
            "or a BERT, RoBERTa or XLM-RoBERTa folder for embeddings and reranking"
        )


def _gguf_task(model: GgufModel) -> str | None:
    values = with_prefix(model.metadata, f"{model.metadata.get('general.architecture')}.")
    if (pooling := values.get("pooling_type")) not in _GGUF_NO_POOLING:
        kind = "a reranker" if pooling == _GGUF_RANK_POOLING else "an embedding model"
        return f"is {kind} (its pooling_type is {pooling!r:.20})"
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
    if (folder.text("modules.json") or "").strip("[] \t\n"):
        return "is a sentence-transformers model, which embeds or reranks (it has modules.json)"
    if folder.json("embedding_config.json").get("pooling"):
        return "is an embedding model (its embedding_config.json sets pooling)"
    if not config.get("is_causal", True):
        return "attends in both directions (its config.json turns is_causal off)"
    # Gemma's value "vision" applies only to images.
    if config.get("use_bidirectional_attention") is True:
        return "attends in both directions (its config.json sets use_bidirectional_attention)"
    return None


def _stated_head(config: Mapping[str, Any]) -> str | None:
    named = config.get("architectures")
    name = str(named[0] if named and isinstance(named, list) else named)
    return (task := head_task(name)) and f"{task} (it is a {name:.80})"
