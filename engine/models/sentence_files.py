"""The files in which sentence-transformers says how a text becomes a vector."""

from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from baton.runtime.cards import EncoderCard
from baton.runtime.errors import ModelError, SettingsError
from baton.runtime.model_files.config import Size, parse_config
from baton.runtime.model_files.folder import ModelFolder

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

TEXT_CONFIG = "sentence_bert_config.json"
# In the order in which their vectors are concatenated.
_LEGACY_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODULES = "Transformer", "Pooling", "Normalize"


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


class SentenceFiles:
    """Any of the files may be missing."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder, name = folder, "config_sentence_transformers.json"
        self.text = parse_config(_TextConfig, folder.json(TEXT_CONFIG), TEXT_CONFIG)
        self.model = parse_config(_ModelConfig, folder.json(name), name)
        self.prompt = self.model.prompts.get(self.model.default_prompt_name or "") or ""
        self.modules = _modules(folder)

    def stated_max_tokens(self) -> float:
        name = "tokenizer_config.json"
        tokenizer = parse_config(_TokenizerConfig, self._folder.json(name), name)
        return self.text.max_seq_length or tokenizer.model_max_length

    def pooling(self) -> tuple[Pooling, ...]:
        if (path := self.modules.get("Pooling")) is None:
            raise ModelError("modules.json has no Pooling, so it gives no single vector for a text")
        name = f"{path}/config.json"
        if path.startswith(("/", ".")) or not path or not (values := self._folder.json(name)):
            raise ModelError(f"{self._folder.path} lacks {name:.80}, which modules.json names")
        legacy = [mode for key, mode in _LEGACY_POOLING_KEYS.items() if values.get(key)]
        modes = values.get("pooling_mode", legacy or "mean")
        values["pooling_mode"] = [modes] if isinstance(modes, str) else modes
        pooling = parse_config(_PoolingConfig, values, name)
        if self.prompt and not pooling.include_prompt:
            problem = "include_prompt = false, which is not supported with a prompt"
            raise ModelError(f"{name} has {problem}")
        return tuple(pooling.pooling_mode)

    def embedding_card(self, pooled_size: int) -> EncoderCard:
        size = min(pooled_size, self.model.truncate_dim or pooled_size)
        is_normalized = "Normalize" in self.modules
        return EncoderCard("embed", size, is_normalized, self.text.do_lower_case, self.prompt)


def choose_max_tokens(positions: int, max_model_len: int | None, default: float) -> int:
    if max_model_len and max_model_len > positions:
        raise SettingsError(f"--max-model-len is {max_model_len}, but this model takes {positions}")
    return int(min(positions, max_model_len or default))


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
