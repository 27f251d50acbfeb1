"""Reads a BERT-family encoder's task and settings, by the rules in docs/reference/models.md."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from baton.engine.models.tasks import head_task
from baton.runtime.cards import EncoderCard
from baton.runtime.errors import ModelError, SettingsError
from baton.runtime.model_files.config import NumLayers, Size, parse_config
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.locate import ModelFiles

FAMILIES = "bert", "xlm-roberta", "roberta"

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# In the order in which their vectors are concatenated.
_LEGACY_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_BARE_MODELS = "BertModel", "RobertaModel", "XLMRobertaModel"
_MODULES = "Transformer", "Pooling", "Normalize"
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


class _Module(BaseModel):
    type: str
    path: str = ""


class _PoolingConfig(BaseModel):
    pooling_mode: list[Pooling] = Field(min_length=1)
    include_prompt: bool = True


class _TextConfig(BaseModel):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _TokenizerConfig(BaseModel):
    model_max_length: float = Field(float("inf"), ge=1)  # Files give 1e30 for no limit.


class _ModelConfig(BaseModel):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] | None = None
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Size | None = None


@dataclass(frozen=True, slots=True)
class EncoderSpec:
    config: BertConfig
    card: EncoderCard
    max_tokens: int
    pooling: tuple[Pooling, ...] = ("cls",)
    activation: str = "Identity"  # Applied to a reranker's score.
    has_default_pooling: bool = False  # True if the files name no pooling.


def is_encoder(files: ModelFiles) -> bool:
    return isinstance(files, ModelFolder) and _model_type(files) in FAMILIES


def refuse_encoder(files: ModelFiles) -> None:
    if is_encoder(files):
        read_encoder_spec(files)  # If it cannot embed or rerank either, raise that error.
        raise ModelError(
            "this model is an encoder, which embeds or reranks and cannot generate; "
            "run it with `baton serve MODEL` or `baton embed-worker --model MODEL`"
        )


def require_stated_task(files: ModelFiles) -> None:
    """Raise unless the files say that the model embeds or reranks. A masked LM's do not."""
    spec = read_encoder_spec(files)
    others = [name for name in spec.config.architectures if name not in _BARE_MODELS]
    if spec.has_default_pooling and others:
        raise ModelError(
            f"{files.path} is a {others[0]:.80}, and its files do not say that it embeds or "
            "reranks; to use its mean-pooled hidden states as an embedding anyway, "
            "give it as --embedding-model, or to `baton embed-worker`"
        )


def read_encoder_spec(files: ModelFiles, max_model_len: int | None = None) -> EncoderSpec:
    folder = _as_encoder(files)
    config = parse_config(BertConfig, folder.json("config.json"))
    if config.hidden_size % config.num_attention_heads:
        heads, size = config.num_attention_heads, config.hidden_size
        raise ModelError(f"{folder.path} has {heads} heads, which do not divide its size of {size}")
    name = "sentence_bert_config.json"
    text = parse_config(_TextConfig, folder.json(name), name)
    name = "config_sentence_transformers.json"
    model = parse_config(_ModelConfig, folder.json(name), name)
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    max_tokens = _max_tokens(folder, config, text, max_model_len)

    modules = _modules(folder)
    is_classifier = any(each.endswith("ForSequenceClassification") for each in config.architectures)
    if is_classifier and "Pooling" not in modules:
        card = EncoderCard("rerank", 1, False, text.do_lower_case, prompt)
        return EncoderSpec(config, card, max_tokens, activation=_activation(config, model))
    if "Pooling" not in modules:
        _refuse_other_task(folder, config, model, has_modules=bool(modules))
    pooling = _pooling(folder, modules["Pooling"], prompt) if "Pooling" in modules else ("mean",)
    size = len(pooling) * config.hidden_size
    size = min(size, model.truncate_dim or size)
    card = EncoderCard("embed", size, "Normalize" in modules, text.do_lower_case, prompt)
    return EncoderSpec(config, card, max_tokens, pooling, has_default_pooling=not modules)


def _refuse_other_task(
    folder: ModelFolder, config: BertConfig, model: _ModelConfig, has_modules: bool
) -> None:
    """Without its head, such a model gives vectors that were never trained for similarity."""
    for name in config.architectures:
        task = "generates text" if name.endswith(("CausalLM", "LMHeadModel")) else head_task(name)
        if task:
            raise ModelError(
                f"{folder.path} {task} (it is a {name:.80}), which is not supported; "
                "choose an embedding model or a reranker"
            )
    if model.model_type == "CrossEncoder":
        raise ModelError(
            f"{folder.path} is a CrossEncoder without a ForSequenceClassification head"
        )
    if has_modules:
        raise ModelError("modules.json has no Pooling, so it gives no single vector for a text")


def _model_type(folder: ModelFolder) -> str:
    return str(folder.json("config.json").get("model_type"))


def _as_encoder(files: ModelFiles) -> ModelFolder:
    if not isinstance(files, ModelFolder):
        raise ModelError(f"an embed worker reads no GGUF file; give the original of {files.path}")
    if not is_encoder(files):
        raise ModelError(
            f"an embed worker runs models of type {' or '.join(FAMILIES)}, "
            f"not {_model_type(files):.80}; "
            "for a model that generates, use `baton serve MODEL` or `baton decode-worker`"
        )
    return files


def _max_tokens(
    folder: ModelFolder, config: BertConfig, text: _TextConfig, wanted: int | None
) -> int:
    positions = config.max_position_embeddings - config.first_position
    if positions < 1:
        raise ModelError("config.json has a pad_token_id past its max_position_embeddings")
    if wanted and wanted > positions:
        raise SettingsError(f"--max-model-len is {wanted}, but this model takes {positions}")
    name = "tokenizer_config.json"
    tokenizer = parse_config(_TokenizerConfig, folder.json(name), name)
    return int(min(positions, wanted or text.max_seq_length or tokenizer.model_max_length))


def _modules(folder: ModelFolder) -> dict[str, str]:
    """Map each kind of module in modules.json, such as "Pooling", to its folder."""
    try:
        modules = TypeAdapter(list[_Module]).validate_json(folder.text("modules.json") or "[]")
    except ValidationError:
        raise ModelError("modules.json must be a JSON list of modules, each with a type") from None
    for module, expected in zip(modules, (*_MODULES, None), strict=False):
        package, kind = module.type.partition(".")[0], module.type.rpartition(".")[2]
        if (package, kind) != ("sentence_transformers", expected):
            raise ModelError(
                f"the module {module.type:.120} of modules.json is not supported; "
                f"choose a model with only {', '.join(_MODULES)}, in that order"
            )
    if modules and modules[0].path not in ("", "."):
        raise ModelError(f"modules.json has the model in {modules[0].path:.80}, not beside it")
    return {kind: module.path for kind, module in zip(_MODULES, modules, strict=False)}


def _pooling(folder: ModelFolder, path: str, prompt: str) -> tuple[Pooling, ...]:
    name = f"{path}/config.json"
    if path.startswith(("/", ".")) or not path or not (values := folder.json(name)):
        raise ModelError(f"{folder.path} lacks {name:.80}, which modules.json names")
    legacy = [mode for key, mode in _LEGACY_POOLING_KEYS.items() if values.get(key)]
    modes = values.get("pooling_mode", legacy or "mean")
    values["pooling_mode"] = [modes] if isinstance(modes, str) else modes
    pooling = parse_config(_PoolingConfig, values, name)
    if prompt and not pooling.include_prompt:
        raise ModelError(f"{name} has include_prompt = false, which is not supported with a prompt")
    return tuple(pooling.pooling_mode)


def _activation(config: BertConfig, model: _ModelConfig) -> str:
    if len(config.id2label) != 1:
        raise ModelError(f"this classifier has {len(config.id2label)} labels; a reranker has one")
    named = str(
        model.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
        or "Sigmoid"
    )
    if (kind := named.rpartition(".")[2]) not in _ACTIVATIONS:
        supported = " or ".join(_ACTIVATIONS)
        raise ModelError(f"the activation {named:.120} is not supported; it must be {supported}")
    return kind
