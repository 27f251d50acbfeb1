"""What an encoder's own files say about it, read as sentence-transformers reads them."""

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

# In the order in which their vectors are joined.
_OLDER_POOLING = {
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
    """Of config.json."""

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
        """RoBERTa keeps the positions up to its padding token's id for padding."""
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
    model_max_length: float = Field(float("inf"), ge=1)  # 1e30 stands for none.


class _ModelConfig(BaseModel):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] | None = None
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Size | None = None


@dataclass(frozen=True, slots=True)
class EncoderSpec:
    shape: BertConfig
    card: EncoderCard
    max_tokens: int
    pooling: tuple[Pooling, ...] = ("cls",)
    activation: str = "Identity"  # Of a reranker's score.
    has_default_pooling: bool = False  # Its files name none.


def is_encoder(files: ModelFiles) -> bool:
    return _kind(files) in FAMILIES


def refuse_encoder(files: ModelFiles) -> None:
    if is_encoder(files):
        read_encoder_spec(files)  # If it does neither, that is the thing to say.
        raise ModelError(
            "this model is an encoder, which embeds or reranks and cannot generate; "
            "run it with `baton serve MODEL` or `baton embed-worker --model MODEL`"
        )


def require_stated_task(files: ModelFiles) -> None:
    """For an encoder whose task the user has not named. A masked LM can embed, if asked to."""
    recipe = read_encoder_spec(files)
    others = [name for name in recipe.shape.architectures if name not in _BARE_MODELS]
    if recipe.has_default_pooling and others:
        raise ModelError(
            f"{files.path} is a {others[0]:.80}, and its files do not say that it embeds or "
            "reranks; to take the mean of its states as an embedding all the same, "
            "give it as --embedding-model, or to `baton embed-worker`"
        )


def read_encoder_spec(files: ModelFiles, max_model_len: int | None = None) -> EncoderSpec:
    folder = _as_encoder(files)
    shape = parse_config(BertConfig, folder.json("config.json"))
    if shape.hidden_size % shape.num_attention_heads:
        heads, size = shape.num_attention_heads, shape.hidden_size
        raise ModelError(f"{folder.path} has {heads} heads in a size of {size}")
    name = "sentence_bert_config.json"
    text = parse_config(_TextConfig, folder.json(name), name)
    name = "config_sentence_transformers.json"
    model = parse_config(_ModelConfig, folder.json(name), name)
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    max_tokens = _max_tokens(folder, shape, text, max_model_len)

    modules = _modules(folder)
    is_classifier = any(each.endswith("ForSequenceClassification") for each in shape.architectures)
    if is_classifier and "Pooling" not in modules:
        card = EncoderCard("rerank", 1, False, text.do_lower_case, prompt)
        return EncoderSpec(shape, card, max_tokens, activation=_activation(shape, model))
    if "Pooling" not in modules:
        _refuse_other_task(folder, shape, model, has_modules=bool(modules))
    pooling = _pooling(folder, modules["Pooling"], prompt) if "Pooling" in modules else ("mean",)
    size = len(pooling) * shape.hidden_size
    size = min(size, model.truncate_dim or size)
    card = EncoderCard("embed", size, "Normalize" in modules, text.do_lower_case, prompt)
    return EncoderSpec(shape, card, max_tokens, pooling, has_default_pooling=not modules)


def _refuse_other_task(
    folder: ModelFolder, shape: BertConfig, model: _ModelConfig, has_modules: bool
) -> None:
    """Without its head, such a model would give vectors that were never trained to be compared."""
    for name in shape.architectures:
        task = "generates text" if name.endswith(("CausalLM", "LMHeadModel")) else head_task(name)
        if task:
            raise ModelError(
                f"{folder.path} {task} (it is a {name:.80}), which is not supported; "
                "choose an embedding model or a reranker"
            )
    if model.model_type == "CrossEncoder":
        raise ModelError(f"{folder.path} is a CrossEncoder, but no ForSequenceClassification model")
    if has_modules:
        raise ModelError("modules.json has no Pooling, so it gives no single vector for a text")


def _kind(files: ModelFiles) -> str:
    is_folder = isinstance(files, ModelFolder)
    return (
        str(ModelFolder(files.path).json("config.json").get("model_type")) if is_folder else "GGUF"
    )


def _as_encoder(files: ModelFiles) -> ModelFolder:
    if not isinstance(files, ModelFolder):
        raise ModelError(f"an embed worker reads no GGUF file; give the original of {files.path}")
    if not is_encoder(files):
        raise ModelError(
            f"an embed worker runs models of type {' or '.join(FAMILIES)}, not {_kind(files):.80}; "
            "for a model that generates, use `baton serve MODEL` or `baton decode-worker`"
        )
    return files


def _max_tokens(
    folder: ModelFolder, shape: BertConfig, text: _TextConfig, wanted: int | None
) -> int:
    positions, name = shape.max_position_embeddings - shape.first_position, "tokenizer_config.json"
    if positions < 1:
        raise ModelError("config.json has a pad_token_id past its max_position_embeddings")
    if wanted and wanted > positions:
        raise SettingsError(f"--max-model-len is {wanted}, but this model takes {positions}")
    tokenizer = parse_config(_TokenizerConfig, folder.json(name), name)
    return int(min(positions, wanted or text.max_seq_length or tokenizer.model_max_length))


def _modules(folder: ModelFolder) -> dict[str, str]:
    """The folder of each, by its kind."""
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
    older = [mode for key, mode in _OLDER_POOLING.items() if values.get(key)]
    modes = values.get("pooling_mode", older or "mean")
    values["pooling_mode"] = [modes] if isinstance(modes, str) else modes
    config = parse_config(_PoolingConfig, values, name)
    if prompt and not config.include_prompt:
        raise ModelError(f"{name} has include_prompt = false, which is not supported with a prompt")
    return tuple(config.pooling_mode)


def _activation(shape: BertConfig, model: _ModelConfig) -> str:
    if len(shape.id2label) != 1:
        raise ModelError(f"this classifier has {len(shape.id2label)} labels; a reranker has one")
    named = str(
        model.activation_fn
        or shape.sentence_transformers.get("activation_fn")
        or shape.sbert_ce_default_activation_function
        or "Sigmoid"
    )
    if (kind := named.rpartition(".")[2]) not in _ACTIVATIONS:
        supported = " or ".join(_ACTIVATIONS)
        raise ModelError(f"the activation {named:.120} is not supported; it must be {supported}")
    return kind
