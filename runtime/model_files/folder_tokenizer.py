"""A folder's tokenizer: its vocabulary, with all that the files beside it change."""

import json

from tokenizers import Tokenizer, models

from baton.runtime.errors import ModelError, one_line
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.tokenizer_classes import BERT, CLASSES, PLAIN, Steps, class_name
from baton.runtime.model_files.tokenizer_config import TokenizerConfig
from baton.runtime.model_files.vocabularies import byte_level_bpe, parse_tokenizer, surround

_REMEDY = "save the tokenizer there with transformers, or give --tokenizer"


class FolderTokenizer:
    def __init__(self, folder: ModelFolder, config: TokenizerConfig) -> None:
        self._folder, self._config = folder, config
        self._class_name = class_name(config.options, folder.json("config.json"))
        self._class = CLASSES.get(self._class_name, PLAIN)

    def read(self) -> tuple[str, dict[str, str]]:
        """As tokenizer.json would have it, and its special tokens by name."""
        text = self._folder.text("tokenizer.json")
        try:
            text = self._from_vocabulary() if text is None else self._from_file(text)
            if self._config.options.split_special_tokens:
                text = _without_special_tokens(text)
        except ModelError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower.
            path, problem = self._folder.path, one_line(error)
            place = f"the vocabulary in {path}" if text is None else path / "tokenizer.json"
            raise ModelError(f"{place} is damaged: {problem}") from error
        return text, self._config.special_tokens(self._class)

    def _from_file(self, text: str) -> str:
        saved = parse_tokenizer(text)
        if not self._class.fits(saved):
            self._class = PLAIN
        if not (self._config.added_tokens(saved, self._class) or self._changed_steps(saved)):
            return text  # Most are so, and a large one takes a second to parse again.
        return str(self._configured(Tokenizer.from_str(text)).to_str())

    def _from_vocabulary(self) -> str:
        if (words := self._folder.text("vocab.txt")) is not None:
            return str(self._configured(self._wordpiece(words)).to_str())
        tokenizer, options = self._configured(self._byte_level_bpe()), self._config.options
        if tokenizer.post_processor is None:
            named = self._config.special_tokens(self._class)
            bos = named.get("bos_token") if options.add_bos_token else None
            surround(tokenizer, bos, named.get("eos_token") if options.add_eos_token else None)
        return str(tokenizer.to_str())

    def _configured(self, tokenizer: Tokenizer) -> Tokenizer:
        tokenizer.add_tokens(self._config.added_tokens(tokenizer, self._class))
        for name, step in self._changed_steps(tokenizer).items():
            setattr(tokenizer, name, step)
        return tokenizer

    def _changed_steps(self, tokenizer: Tokenizer) -> Steps:
        named = self._config.special_tokens(self._class)
        ids = {name: tokenizer.token_to_id(text) for name, text in named.items()}
        markers = {name: (named[name], id_) for name, id_ in ids.items() if id_ is not None}
        steps = self._class.steps(tokenizer, self._config.options, markers)
        return {
            k: step for k, step in steps.items() if _state(step) != _state(getattr(tokenizer, k))
        }

    def _wordpiece(self, words: str) -> Tokenizer:
        # Other classes, such as the Japanese one, split words in ways of their own.
        if self._class is not BERT and self._config.options.tokenizer_class:
            raise self._needs_file()
        self._class = BERT
        ids = {token: id_ for id_, token in enumerate(words.removesuffix("\n").split("\n"))}
        named = {**BERT.special_tokens, **self._config.special_tokens(BERT)}
        if named["unk_token"] not in ids:
            raise ModelError(f"vocab.txt lacks {named['unk_token']:.80}")
        for name in "cls_token", "sep_token":  # Others than the usual ones may be added tokens.
            if named[name] == BERT.special_tokens[name] and named[name] not in ids:
                raise ModelError(f"vocab.txt lacks {named[name]}")
        return Tokenizer(models.WordPiece(ids, unk_token=named["unk_token"]))

    def _byte_level_bpe(self) -> Tokenizer:
        folder = self._folder
        ids, merges = folder.json("vocab.json"), folder.text("merges.txt")
        if not ids or merges is None:
            problem = f"{folder.path} has no tokenizer.json, nor vocab.json and merges.txt"
            raise ModelError(f"{problem}; {_REMEDY}")
        if (splitting := self._class.splitting) is None:
            raise self._needs_file()
        lines = [line.strip(" \t") for line in merges.split("\n")]
        if not any(lines):
            raise ModelError(f"merges.txt in {folder.path} is empty; fetch it again")
        lines = [line for line in lines if line and not line.startswith("#version")]
        return byte_level_bpe(ids, lines, splitting)

    def _needs_file(self) -> ModelError:
        return ModelError(
            f"the tokenizer in {self._folder.path} is of the kind {self._class_name:.80}, "
            f"which is read only from tokenizer.json; {_REMEDY}"
        )


def _state(step: object) -> object:
    return None if step is None else step.__getstate__()


def _without_special_tokens(text: str) -> str:
    """They keep their ids as words of the vocabulary, which no text is searched for."""
    content = json.loads(text)
    vocab, added = content["model"]["vocab"], content["added_tokens"]
    if isinstance(vocab, dict):
        vocab |= {token["content"]: token["id"] for token in added}
    content["added_tokens"] = [t for t in added if not t["special"] or t["id"] >= len(vocab)]
    return json.dumps(content)
