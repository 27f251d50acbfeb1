"""The part of a model that concerns text: its tokenizer, chat template and special tokens."""

import json
import os.path
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Protocol, Self

from tokenizers import Tokenizer

from baton.runtime.errors import ModelError, SettingsError
from baton.runtime.model_files.folder_text import FolderText
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.gguf_text import GgufText
from baton.runtime.model_files.locate import ModelFiles, find_tokenizer
from baton.runtime.model_files.vocabularies import parse_tokenizer
from baton.runtime.text_encoding import read_text

# What a model may set, each with its range.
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
    tool_use_template: str | None = None  # If the model has another one for chats with tools.

    def with_template(self, chat_template: str) -> Self:
        """With one template in place of all of its own."""
        return replace(self, chat_template=chat_template, tool_use_template=None)

    @cached_property
    def digest(self) -> str:
        """Of all that decides a request's tokens and its default sampling."""
        parts = (
            self.tokenizer_digest,
            self.chat_template,
            self.tool_use_template,
            dict(self.special_tokens),
            sorted(self.eos_token_ids),
            {name: float(value) for name, value in self.sampling_defaults.items()},
        )
        return blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return parse_tokenizer(self.tokenizer_json)

    @cached_property
    def tokenizer_digest(self) -> str:
        """The same however the file was indented or its keys ordered."""
        return blake2b(self.tokenizer.to_str().encode(), digest_size=8).hexdigest()

    @cached_property
    def num_token_ids(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1


class _Source(Protocol):
    """Some files' word on each part. What is `object` has not been checked."""

    path: Path

    def tokenizer(self) -> tuple[str, dict[str, str]]:
        """As tokenizer.json would have it, and its special tokens by name."""

    def fits(self, tokenizer: Tokenizer) -> bool: ...

    def chat_templates(self) -> list[dict[str, object]]:
        """By name, for each place that can hold some. The place that overrules comes first."""

    def eos_ids(self, tokenizer: Tokenizer) -> list[int]: ...

    def sampling_defaults(self) -> dict[str, object]: ...


def load_text_files(
    model: ModelFiles, chat_template: str | None = None, tokenizer: str | None = None
) -> TextFiles:
    """The last two are the settings of those names. What they give comes before the model's own."""
    own = _source(model)
    sources = [_source(find_tokenizer(tokenizer)), own] if tokenizer else [own]
    tokenizer_json, special_tokens = sources[0].tokenizer()
    parsed = parse_tokenizer(tokenizer_json)
    if tokenizer and not own.fits(parsed):
        raise SettingsError(
            f"--tokenizer {tokenizer} has other tokens than {model.path}; give the model's original"
        )

    eos_token_ids = {id_ for source in sources for id_ in source.eos_ids(parsed)}
    if (eos := parsed.token_to_id(special_tokens.get("eos_token", ""))) is not None:
        eos_token_ids.add(eos)
    template, tool_use = (
        (read_chat_template(chat_template), None) if chat_template else _own_templates(sources)
    )
    defaults = _sampling_defaults(sources[0]) | _sampling_defaults(own)
    ends = frozenset(eos_token_ids)
    return TextFiles(tokenizer_json, template, special_tokens, ends, defaults, tool_use)


def read_chat_template(setting: str) -> str:
    path = os.path.expanduser(setting)  # noqa: PTH111 (pathlib raises on text that is no path)
    if os.path.exists(path):  # noqa: PTH110
        return read_text(Path(path), SettingsError)
    if "{{" in setting or "{%" in setting:
        return setting
    raise SettingsError(f"--chat-template {setting} is neither a file nor a Jinja template")


def _source(files: ModelFiles) -> _Source:
    return GgufText(files) if isinstance(files, GgufModel) else FolderText(files)


def _sampling_defaults(source: _Source) -> dict[str, float]:
    defaults = {}
    for name, value in source.sampling_defaults().items():
        if name not in _SAMPLING_RANGES:
            continue
        least, most = _SAMPLING_RANGES[name]
        if isinstance(value, bool) or not (
            isinstance(value, int | float) and least <= value <= most
        ):
            file = source.path if source.path.is_file() else source.path / "generation_config.json"
            raise ModelError(
                f"{file}: {name} must be a number from {least} to {most}, not {value!r:.80}"
            )
        defaults[name] = value
    return defaults


def _own_templates(sources: Sequence[_Source]) -> tuple[str | None, str | None]:
    """The default one and the one for tools. A default overrules both of every later place."""
    tool_use = None
    for source in sources:
        for named in source.chat_templates():
            tool_use = tool_use or _as_template(named.get("tool_use"), source)
            if default := _as_template(named.get("default"), source):
                return default, tool_use
    return None, tool_use


def _as_template(value: object, source: _Source) -> str | None:
    if not value:
        return None
    if isinstance(value, str):
        return value
    raise ModelError(f"the chat_template in {source.path} is not text; give --chat-template")
