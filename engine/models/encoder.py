"""Reads a BERT-family encoder's task and settings, by the rules in docs/reference/models.md."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from baton.engine.models.sentence_files import Pooling, SentenceFiles, choose_max_tokens
from baton.engine.models.tasks import head_task, states_pooling
from baton.runtime.cards import EncoderCard
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import NumLayers, Size, parse_config
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.locate import ModelFiles

FAMILIES = "bert", "xlm-roberta", "roberta"

_BARE_MODELS = "BertModel", "RobertaModel", "XLMRobertaModel"
_ACTIVATIONS = "Identity", "Sigmoid", "Tanh"


class BertConfig(BaseModel):
    model_type: str
    architectures: list[str] = []
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: NumLayers
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    pad_token_id: int = Field(1, ge=0)
    layer_norm_eps: float = Field(1e-12, gt=0)
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    quantization_config: None = None
    id2label: dict[str, Any] = {"0": None, "1": None}
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def first_position(self) -> int:
        """RoBERTa reserves the positions up to its padding token's id."""
        return 0 if self.model_type == "bert" else self.pad_token_id + 1

    @property
    def layer_weights(self) -> int:
        return self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)

    @property
    def num_weights(self) -> int:
        return self.vocab_size * self.hidden_size + self.num_hidden_layers * self.layer_weights


@dataclass(frozen=True, slots=True)
class EncoderSpec:
    config: BertConfig
    card: EncoderCard
    max_tokens: int
    pooling: tuple[Pooling, ...] = ("cls",)
    activation: str = "Identity"  # Applied to a reranker's score.
    has_default_pooling: bool = False  # True if the files name no pooling.

    @property
    def weight_bytes(self) -> int:
        return 4 * self.config.num_weights


def is_bert(files: ModelFiles) -> bool:
    model_type = isinstance(files, ModelFolder) and files.json("config.json").get("model_type")
    return model_type in FAMILIES


def is_encoder(files: ModelFiles) -> bool:
    """Whether the model is one for an embed worker. That includes a decoder with a pooling."""
    return is_bert(files) or states_pooling(files)


def refuse_encoder(files: ModelFiles) -> None:
    if is_bert(files):
        read_encoder_spec(files)  # If it cannot embed or rerank either, raise that error.
        raise ModelError(
            "this model is an encoder, which embeds or reranks and cannot generate; "
            "run it with `baton serve MODEL` or `baton embed-worker --model MODEL`"
        )


def require_stated_task(files: ModelFiles) -> None:
    """Raise unless the files say that the model embeds or reranks. A masked LM's do not."""
    if not is_bert(files):
        return
    spec = read_encoder_spec(files)
    others = [name for name in spec.config.architectures if name not in _BARE_MODELS]
    if spec.has_default_pooling and others:
        raise ModelError(
            f"{files.path} is a {others[0]:.80}, and its files do not say that it embeds or "
            "reranks; to use its mean-pooled hidden states as an embedding anyway, "
            "give it as --embedding-model, or to `baton embed-worker`"
        )


def read_encoder_spec(folder: ModelFiles, max_model_len: int | None = None) -> EncoderSpec:
    """For a model that `is_bert`."""
    assert isinstance(folder, ModelFolder)
    config = parse_config(BertConfig, folder.json("config.json"))
    if config.hidden_size % config.num_attention_heads:
        heads, size = config.num_attention_heads, config.hidden_size
        raise ModelError(f"{folder.path} has {heads} heads, which do not divide its size of {size}")
    if (positions := config.max_position_embeddings - config.first_position) < 1:
        raise ModelError("config.json has a pad_token_id past its max_position_embeddings")
    files = SentenceFiles(folder)
    max_tokens = choose_max_tokens(positions, max_model_len, files.stated_max_tokens())

    is_classifier = any(each.endswith("ForSequenceClassification") for each in config.architectures)
    if is_classifier and "Pooling" not in files.modules:
        card = EncoderCard("rerank", 1, False, files.text.do_lower_case, files.prompt)
        activation = _activation(config, files.model.activation_fn)
        return EncoderSpec(config, card, max_tokens, activation=activation)
    if "Pooling" not in files.modules:
        _refuse_other_task(folder, config, files)
    pooling = files.pooling() if files.modules else ("mean",)
    card = files.embedding_card(len(pooling) * config.hidden_size)
    return EncoderSpec(config, card, max_tokens, pooling, has_default_pooling=not files.modules)


def _refuse_other_task(folder: ModelFolder, config: BertConfig, files: SentenceFiles) -> None:
    """Without its head, such a model gives vectors that were never trained for similarity."""
    for name in config.architectures:
        task = "generates text" if name.endswith(("CausalLM", "LMHeadModel")) else head_task(name)
        if task:
            raise ModelError(
                f"{folder.path} {task} (it is a {name:.80}), which is not supported; "
                "choose an embedding model or a reranker"
            )
    if files.model.model_type == "CrossEncoder":
        raise ModelError(
            f"{folder.path} is a CrossEncoder without a ForSequenceClassification head"
        )


def _activation(config: BertConfig, activation_fn: str | None) -> str:
    if len(config.id2label) != 1:
        raise ModelError(f"this classifier has {len(config.id2label)} labels; a reranker has one")
    named = str(
        activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
        or "Sigmoid"
    )
    if (kind := named.rpartition(".")[2]) not in _ACTIVATIONS:
        supported = " or ".join(_ACTIVATIONS)
        raise ModelError(f"the activation {named:.120} is not supported; it must be {supported}")
    return kind
