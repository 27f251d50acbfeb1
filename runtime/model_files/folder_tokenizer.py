"""Loads a folder's tokenizer from tokenizer.json, vocab.txt, or vocab.json with merges.txt.

The side files (see `tokenizer_config.py`) apply as in transformers 5: added tokens and their flags,
special tokens, prefix space, lower-casing and `split_special_tokens`. `add_bos_token` and
`add_eos_token` count only without a tokenizer.json. Unlike in transformers, a byte-level
tokenizer.json keeps its own pre-tokenizer and all of its added tokens.

`AutoTokenizer` is not used, because every process of a cluster loads the tokenizer as it starts.
Even without torch it takes 1.3 to 1.4 s of CPU time, where this takes 0.1 s for a tokenizer.json
and at most 0.3 s for a bare vocabulary. It also drops the digit splitting that SmolLM needs.
"""

import json

from tokenizers import Tokenizer, models

from baton.runtime.errors import ModelError, one_line
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.tokenizer_classes import BERT, CLASSES, PLAIN, Steps, class_name
from baton.runtime.model_files.tokenizer_config import TokenizerConfig
from baton.runtime.model_files.vocabularies import add_bos_and_eos, byte_level_bpe, parse_tokenizer

_REMEDY = "save the tokenizer there with transformers, or give --tokenizer"


class FolderTokenizer:
    def __init__(self, folder: ModelFolder, config: TokenizerConfig) -> None:
        self._folder, self._config = folder, config
        self._class_name = class_name(config.options, folder.json("config.json"))
        self._class = CLASSES.get(self._class_name, PLAIN)

    def read(self) -> tuple[str, dict[str, str]]:
        """Returns the tokenizer in tokenizer.json's format, and its special tokens by name."""
        text = self._folder.text("tokenizer.json")
        try:
            text = self._from_vocabulary() if text is None else self._from_tokenizer_json(text)
            if self._config.options.split_special_tokens:
                text = _without_special_tokens(text)
        except ModelError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower.
            path, problem = self._folder.path, one_line(error)
            place = f"the vocabulary in {path}" if text is None else path / "tokenizer.json"
            raise ModelError(f"{place} is damaged: {problem}") from error
        return text, self._config.special_tokens(self._class)

    def _from_tokenizer_json(self, text: str) -> str:
        saved = parse_tokenizer(text)
        if not self._class.matches(saved):
            self._class = PLAIN
        if not (self._config.added_tokens(saved, self._class) or self._changed_steps(saved)):
            return text  # The usual case. Parsing a large tokenizer again would take a second.
        return str(self._configured(Tokenizer.from_str(text)).to_str())

    def _from_vocabulary(self) -> str:
        if (words := self._folder.text("vocab.txt")) is not None:
            return str(self._configured(self._wordpiece(words)).to_str())
        tokenizer, options = self._configured(self._byte_level_bpe()), self._config.options
        if tokenizer.post_processor is None:
            named = self._config.special_tokens(self._class)
            bos = named.get("bos_token") if options.add_bos_token else None
            eos = named.get("eos_token") if options.add_eos_token else None
            add_bos_and_eos(tokenizer, bos, eos)
        return str(tokenizer.to_str())

    def _configured(self, tokenizer: Tokenizer) -> Tokenizer:
        tokenizer.add_tokens(self._config.added_tokens(tokenizer, self._class))
        for name, step in self._changed_steps(tokenizer).items():
            setattr(tokenizer, name, step)
        return tokenizer

    def _changed_steps(self, tokenizer: Tokenizer) -> Steps:
        """Returns the pipeline steps in which the tokenizer's class differs from `tokenizer`."""
        named = self._config.special_tokens(self._class)
        ids = {name: tokenizer.token_to_id(text) for name, text in named.items()}
        special = {name: (named[name], id_) for name, id_ in ids.items() if id_ is not None}
        steps = self._class.steps(tokenizer, self._config.options, special)
        return {k: new for k, new in steps.items() if _state(new) != _state(getattr(tokenizer, k))}

    def _wordpiece(self, words: str) -> Tokenizer:
        # Other classes with a vocab.txt, such as BertJapaneseTokenizer, split words differently.
        if self._class is not BERT and self._config.options.tokenizer_class:
            raise self._needs_tokenizer_json()
        self._class = BERT
        ids = {token: id_ for id_, token in enumerate(words.removesuffix("\n").split("\n"))}
        named = {**BERT.special_tokens, **self._config.special_tokens(BERT)}
        if named["unk_token"] not in ids:
            raise ModelError(f"vocab.txt lacks {named['unk_token']:.80}")
        for name in "cls_token", "sep_token":  # Custom ones may be added tokens instead.
            if named[name] == BERT.special_tokens[name] and named[name] not in ids:
                raise ModelError(f"vocab.txt lacks {named[name]}")
        return Tokenizer(models.WordPiece(ids, unk_token=named["unk_token"]))

    def _byte_level_bpe(self) -> Tokenizer:
        folder = self._folder
        ids, merges = folder.json("vocab.json"), folder.text("merges.txt")
        if not ids or merges is None:
            problem = f"{folder.path} has no tokenizer.json, nor vocab.json and merges.txt"
            raise ModelError(f"{problem}; {_REMEDY}")
        if (rules := self._class.split_rules) is None:
            raise self._needs_tokenizer_json()
        lines = [line.strip(" \t") for line in merges.split("\n")]
        if not any(lines):
            raise ModelError(f"merges.txt in {folder.path} is empty; fetch it again")
        lines = [line for line in lines if line and not line.startswith("#version")]
        return byte_level_bpe(ids, lines, rules)

    def _needs_tokenizer_json(self) -> ModelError:
        return ModelError(
            f"the tokenizer in {self._folder.path} is of the kind {self._class_name:.80}, "
            f"which is read only from tokenizer.json; {_REMEDY}"
        )


def _state(step: object) -> object:
    return None if step is None else step.__getstate__()


def _without_special_tokens(text: str) -> str:
    """Implements `split_special_tokens`: they keep their ids, but no longer match in a text."""
    content = json.loads(text)
    vocab, added = content["model"]["vocab"], content["added_tokens"]
    if isinstance(vocab, dict):
        vocab |= {token["content"]: token["id"] for token in added}
    content["added_tokens"] = [t for t in added if not t["special"] or t["id"] >= len(vocab)]
    return json.dumps(content)
