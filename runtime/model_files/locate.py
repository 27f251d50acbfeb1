"""Resolves a model's path or hub id to its files: a Hugging Face folder or a GGUF file."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from baton.runtime.errors import ModelError
from baton.runtime.model_files.folder import TEMPLATE_FOLDER, ModelFolder
from baton.runtime.model_files.gguf import PART, GgufModel, read_gguf, read_gguf_metadata
from baton.runtime.model_files.hub import HubFiles, Repo, names_under

ModelFiles = ModelFolder | GgufModel

_TEXT_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("embedding_config.json", "processor_config.json"),
    *(f"{TEMPLATE_FOLDER}/default.jinja", f"{TEMPLATE_FOLDER}/tool_use.jinja"),
)
_OLDER_TOKENIZER_FILES = "vocab.json", "merges.txt", "vocab.txt"
# In order of preference: the file that identifies a format, and the pattern of its weight files.
WEIGHT_FORMATS = {
    "model.safetensors": "model.safetensors",
    "model.safetensors.index.json": "model*.safetensors",
    "pytorch_model.bin": "pytorch_model.bin",
    "pytorch_model.bin.index.json": "pytorch_model*.bin",
}
_DEFAULT_QUANT = "Q4_K_M"
_CACHED_SNAPSHOT = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/\w+/?$")


def default_names(model: str) -> tuple[str, ...]:
    """Returns the default served names: the id or path as given, and its last component."""
    last_part = Path(os.path.normpath(Path(model).absolute())).name
    in_cache = _CACHED_SNAPSHOT.search(model)  # Such a path ends in a commit, so add the hub id.
    names = model, last_part, in_cache and f"{in_cache[1]}/{in_cache[2]}"
    return tuple(dict.fromkeys(name for name in names if name))


def find_model(model: str, revision: str | None = None, *, weights: bool) -> ModelFiles:
    """Downloads the model if necessary. A GGUF file is downloaded even without `weights`."""
    return _Search(model, weights).find(revision)


def find_description(model: str, revision: str | None) -> ModelFiles:
    """Finds only the config and tokenizer, for an external engine that reads the weights itself."""
    return _Search(model, weights=False, read=read_gguf_metadata).find(revision)


def find_tokenizer(tokenizer: str) -> ModelFiles:
    path = Path(tokenizer).expanduser()
    if path.name == "tokenizer.json" and path.is_file():
        return ModelFolder(path.parent)
    return _Search(tokenizer, False, is_tokenizer=True, read=read_gguf_metadata).find(None)


def measure_on_hub(model: str, revision: str | None) -> HubFiles:
    return Repo(model, revision).measure(lambda names: _weight_files(model, names))


def is_on_disk(model: str) -> bool:
    return any(Path(each).expanduser().exists() for each in (model, _split_quant(model)[0]))


@dataclass(frozen=True, slots=True)
class _Search:
    """A search for the files of `name`: a path or hub id, optionally followed by `:QUANT`."""

    name: str
    weights: bool
    is_tokenizer: bool = False
    read: Callable[[Path], GgufModel] = read_gguf

    def find(self, revision: str | None) -> ModelFiles:
        location, quant = _split_quant(self.name)
        if (path := Path(location).expanduser()).is_file():
            if quant:
                raise ModelError(f"{location} is one file; leave out :{quant}, or give its folder")
            # Other tools store GGUF files without the suffix, so any other file is tried as GGUF.
            if path.suffix in (".json", ".safetensors", ".bin"):
                remedy = "give the folder with config.json, or a GGUF file"
                raise ModelError(f"{path} is a file; {remedy}")
            return self.read(path)
        if path.is_dir():
            names = names_under(path)
        elif location.startswith((".", "/", "~")) or location.count("/") > 1 or _is_gguf(location):
            kind = "file" if _is_gguf(location) else "folder"
            raise ModelError(f"there is no {kind} {location}; give a model's path or its hub id")
        else:  # Use the selected names, since the cached folder may hold other files too.
            path, names = Repo(location, revision).fetch(self._select_files)
        if parts := self._gguf_parts(names):
            return self.read(path / parts[0])
        return ModelFolder(path)

    def _select_files(self, names: Sequence[str]) -> list[str]:
        if parts := self._gguf_parts(names):
            return parts
        texts = _TEXT_FILES + _OLDER_TOKENIZER_FILES * ("tokenizer.json" not in names)
        weights = _weight_files(self.name, names) if self.weights else []
        pooling = [name for name in names if fnmatchcase(name, "*Pooling/config.json")]
        return [name for name in texts if name in names] + pooling + weights

    def _gguf_parts(self, names: Sequence[str]) -> list[str]:
        """Returns the files of the wanted GGUF model, or none for Hugging Face's format."""
        location, quant = _split_quant(self.name)
        models: dict[str, list[str]] = {}
        for name in sorted(filter(_is_gguf, names)):
            if "mmproj" not in name:  # That is a vision encoder.
                models.setdefault(PART.sub("", name), []).append(name)
        keys = ["tokenizer.json", *_OLDER_TOKENIZER_FILES] if self.is_tokenizer else ["config.json"]
        is_complete = self.is_tokenizer or any(name in names for name in WEIGHT_FORMATS)
        if not quant and any(key in names for key in keys) and (is_complete or not models):
            return []
        if not models:
            lacking = "GGUF file" if quant else f"{keys[0]} and no GGUF file"
            raise ModelError(f"{location} has no {lacking}; give a model in one of those formats")
        found = list(models) if len(models) == 1 and not quant else _with_quant(models, quant)
        if len(found) != 1:
            problem = f"no single {quant} file" if quant else "several GGUF files"
            remedy = f"write {location}:QUANT, with the end of one of these names"
            raise ModelError(f"{location} has {problem}; {remedy}: {', '.join(found or models)}")
        return found if found[0] in names else models[found[0]]  # Prefer an unsplit copy.


def _with_quant(models: dict[str, list[str]], quant: str | None) -> list[str]:
    ending = re.escape((quant or _DEFAULT_QUANT).removesuffix(".gguf"))
    return [name for name in models if re.search(rf"(?i)(^|[-._/]){ending}\.gguf$", name)]


def _weight_files(model: str, names: Sequence[str]) -> list[str]:
    for entry, pattern in WEIGHT_FORMATS.items():
        if entry in names:
            return [name for name in names if name == entry or fnmatchcase(name, pattern)]
    raise ModelError(f"{model} has no weights; choose a model with {' or '.join(WEIGHT_FORMATS)}")


def _split_quant(model: str) -> tuple[str, str | None]:
    location, _, quant = model.rpartition(":")
    is_plain = not (location and quant) or Path(model).expanduser().exists()
    return (model, None) if is_plain else (location, quant)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")
