"""Reads a model folder's tokenizer, chat templates, EOS ids and sampling defaults."""

from functools import cached_property

from tokenizers import Tokenizer

from baton.runtime.errors import ModelError
from baton.runtime.model_files.folder import TEMPLATE_FOLDER, ModelFolder
from baton.runtime.model_files.folder_tokenizer import FolderTokenizer
from baton.runtime.model_files.tokenizer_config import TokenizerConfig


class FolderText:
    def __init__(self, folder: ModelFolder) -> None:
        self.path, self._folder = folder.path, folder

    def tokenizer(self) -> tuple[str, dict[str, str]]:
        """Returns the tokenizer in tokenizer.json's format, and its special tokens by name."""
        return FolderTokenizer(self._folder, self._config).read()

    def chat_templates(self) -> list[dict[str, object]]:
        """Returns the templates by name for each place that can hold some, by precedence."""
        files = {"default": self._folder.text("chat_template.jinja")}
        for name in ("default", "tool_use"):
            files[name] = self._folder.text(f"{TEMPLATE_FOLDER}/{name}.jinja") or files.get(name)
        configs = map(self._folder.json, ("chat_template.json", "tokenizer_config.json"))
        return [dict(files), *(_by_name(config.get("chat_template")) for config in configs)]

    def sampling_defaults(self) -> dict[str, object]:
        return self._folder.json("generation_config.json")

    def eos_ids(self, tokenizer: Tokenizer) -> list[int]:
        ids = map(tokenizer.token_to_id, self._config.eos_texts)
        named = [id_ for id_ in ids if id_ is not None]
        return named + self._eos_ids("config.json") + self._eos_ids("generation_config.json")

    def is_compatible(self, tokenizer: Tokenizer) -> bool:
        """Whether a tokenizer from `--tokenizer` could belong to this model."""
        vocab_size = self._folder.json("config.json").get("vocab_size")
        return not isinstance(vocab_size, int) or tokenizer.get_vocab_size(False) <= vocab_size

    @cached_property
    def _config(self) -> TokenizerConfig:
        return TokenizerConfig(self._folder)

    def _eos_ids(self, name: str) -> list[int]:
        value = self._folder.json(name).get("eos_token_id", [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int and token < 2**32 for token in ids):
            raise ModelError(f"{self.path / name}: eos_token_id must be ids, not {value!r}")
        return [token for token in ids if token >= 0]  # Some configs write -1 for no EOS.


def _by_name(templates: object) -> dict[str, object]:
    if isinstance(templates, list) and all(isinstance(each, dict) for each in templates):
        return {str(each.get("name")): each.get("template") for each in templates}
    return templates if isinstance(templates, dict) else {"default": templates}
