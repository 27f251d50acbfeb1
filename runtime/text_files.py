"""The part of a model that concerns text: its tokenizer, chat template and special tokens."""

import json
import os.path
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from baton.runtime.errors import ModelError, SettingsError, one_line
from baton.runtime.model_folder import ModelFolder
from baton.runtime.text_encoding import read_text

# What `generation_config.json` may set, each with its range.
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class TextFiles:
    tokenizer_json: str
    chat_template: str | None
    special_tokens: Mapping[str, str]  # As templates name them: "bos_token" and so on.
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return _parse_tokenizer(self.tokenizer_json)

    @cached_property
    def tokenizer_digest(self) -> str:
        """The same however the file was indented or its keys ordered."""
        canonical = json.dumps(json.loads(self.tokenizer.to_str()), sort_keys=True)
        return blake2b(canonical.encode(), digest_size=8).hexdigest()

    @cached_property
    def num_token_ids(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1


def load_text_files(folder: ModelFolder, chat_template: str | None = None) -> TextFiles:
    """`chat_template` is the setting: a path, the template itself, or None for the model's own."""
    tokenizer_json = folder.text("tokenizer.json")
    if tokenizer_json is None:
        raise ModelError(
            f"{folder.path} has no tokenizer.json; save the tokenizer there with transformers"
        )
    try:
        tokenizer = _parse_tokenizer(tokenizer_json)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ModelError(f"{folder.path}/tokenizer.json is damaged: {one_line(error)}") from error

    config = folder.json("tokenizer_config.json")
    special_tokens = _special_tokens(folder.json("special_tokens_map.json") | config)
    eos_token_ids = {*_eos_ids(folder, "config.json"), *_eos_ids(folder, "generation_config.json")}
    if (eos := tokenizer.token_to_id(special_tokens.get("eos_token", ""))) is not None:
        eos_token_ids.add(eos)
    template = read_chat_template(chat_template) if chat_template else _own_template(folder, config)
    return TextFiles(
        tokenizer_json,
        template,
        special_tokens,
        frozenset(eos_token_ids),
        _sampling_defaults(folder),
    )


def read_chat_template(setting: str) -> str:
    path = os.path.expanduser(setting)  # noqa: PTH111 (pathlib raises on text that is no path)
    if os.path.exists(path):  # noqa: PTH110
        return read_text(Path(path), SettingsError)
    if "{{" in setting or "{%" in setting:
        return setting
    raise SettingsError(f"--chat-template {setting} is neither a file nor a Jinja template")


def _parse_tokenizer(tokenizer_json: str) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_str(tokenizer_json)
    # Left over from training in some files, these would cut or pad prompts without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _eos_ids(folder: ModelFolder, name: str) -> list[int]:
    value = folder.json(name).get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int and token < 2**32 for token in ids):
        raise ModelError(f"{folder.path / name}: eos_token_id must be ids, not {value!r}")
    return [token for token in ids if token >= 0]  # Some write -1 for none.


def _sampling_defaults(folder: ModelFolder) -> dict[str, float]:
    config = folder.json("generation_config.json")
    defaults = {name: config[name] for name in _SAMPLING_RANGES if config.get(name) is not None}
    for name, value in defaults.items():
        least, most = _SAMPLING_RANGES[name]
        if type(value) not in (int, float) or not least <= value <= most:
            raise ModelError(
                f"{folder.path / 'generation_config.json'}: {name} must be a number "
                f"from {least} to {most}, not {value!r}"
            )
    return defaults


def _own_template(folder: ModelFolder, config: Mapping[str, Any]) -> str | None:
    template = (
        folder.text("chat_template.jinja")
        or folder.json("chat_template.json").get("chat_template")
        or config.get("chat_template")
    )
    if isinstance(template, list):  # Several, by name.
        named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    if not isinstance(template, str | None):
        raise ModelError(f"the chat_template in {folder.path} is not text; give --chat-template")
    return template
