"""What a model's folder says of text: its tokenizer, template, special tokens and sampling."""

from typing import Any

from tokenizers import Tokenizer, normalizers

from baton.runtime.errors import ModelError, one_line
from baton.runtime.model_folder import TEMPLATE_FOLDER, ModelFolder
from baton.runtime.vocabularies import SPLITTINGS, add_markers, byte_level_bpe, mark_spaces
from baton.runtime.wordpiece import bert_normalizer, wordpiece_json

# For a tokenizer that is saved as vocab.json and merges.txt: by its class, or else by the model's.
_OLDER_KINDS = {"gpt2": "gpt-2", "opt": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2"}
_OLDER_END = "<|endoftext|>"  # Their classes' default for each special token.


class FolderText:
    def __init__(self, folder: ModelFolder) -> None:
        self.path, self._folder = folder.path, folder
        self._config = folder.json("tokenizer_config.json")

    def chat_templates(self) -> list[dict[str, object]]:
        files = {"default": self._folder.text("chat_template.jinja")}
        for name in ("default", "tool_use"):
            files[name] = self._folder.text(f"{TEMPLATE_FOLDER}/{name}.jinja") or files.get(name)
        configs = self._folder.json("chat_template.json"), self._config
        return [dict(files), *(_by_name(config.get("chat_template")) for config in configs)]

    def sampling_defaults(self) -> dict[str, object]:
        return self._folder.json("generation_config.json")

    def special_tokens(self) -> dict[str, str]:
        config = self._folder.json("special_tokens_map.json") | self._config
        texts = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    def eos_ids(self) -> list[int]:
        return self._eos_ids("config.json") + self._eos_ids("generation_config.json")

    def fits(self, tokenizer: Tokenizer) -> bool:
        """Whether another tokenizer could be this model's."""
        num_rows = self._folder.json("config.json").get("vocab_size")
        return not isinstance(num_rows, int) or tokenizer.get_vocab_size(False) <= num_rows

    def tokenizer_json(self) -> str:
        if (text := self._folder.text("tokenizer.json")) is not None:
            return self._as_configured(text)
        if (vocab := self._folder.text("vocab.txt")) is not None:
            return wordpiece_json(vocab, self._config, self.special_tokens())
        ids, merges = self._folder.json("vocab.json"), self._folder.text("merges.txt")
        if not ids or merges is None:
            raise ModelError(
                f"{self.path} has no tokenizer.json, nor vocab.json and merges.txt; "
                "save the tokenizer there with transformers, or give --tokenizer"
            )
        kind = self._older_kind()
        try:
            return self._older_tokenizer(ids, merges, kind)
        except ModelError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower.
            problem = f"vocab.json and merges.txt in {self.path} are damaged: {one_line(error)}"
            raise ModelError(problem) from error

    def _as_configured(self, text: str) -> str:
        """For these kinds transformers lets the config overrule the file, which may differ."""
        kind = str(self._config.get("tokenizer_class")).removesuffix("Fast")
        is_bert = kind in ("BertTokenizer", "None") and "do_lower_case" in self._config
        if not (is_bert or kind == "LlamaTokenizer"):
            return text
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception:  # The caller says what is wrong with it.
            return text
        if is_bert and isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
            tokenizer.normalizer = bert_normalizer(self._config)
        # DeepSeek names Llama's class for tokenizers of other kinds.
        elif not is_bert and getattr(tokenizer.model, "byte_fallback", False):
            adds_space = bool(self._config.get("add_prefix_space", True))
            mark_spaces(tokenizer, adds_space, bool(self._config.get("legacy")))
        return str(tokenizer.to_str())

    def _older_kind(self) -> str:
        model = self._folder.json("config.json")
        named = str(self._config.get("tokenizer_class") or model.get("model_type"))
        if (kind := _OLDER_KINDS.get(named.lower().partition("tokenizer")[0])) is None:
            raise ModelError(
                f"the tokenizer in {self.path} is of the kind {named}, which is read only from "
                "tokenizer.json; save it there with transformers, or give --tokenizer"
            )
        return kind

    def _older_tokenizer(self, ids: dict[str, int], merges: str, kind: str) -> str:
        added = self._folder.json("added_tokens.json")
        markers = dict.fromkeys(added, False)
        for id_, token in self._config.get("added_tokens_decoder", {}).items():
            added[token["content"]], markers[token["content"]] = int(id_), token.get("special")
        ids = ids | added
        usual = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _OLDER_END)
        named = usual | self.special_tokens()
        listed = (self._folder.json("special_tokens_map.json") | self._config).get(
            "additional_special_tokens", ()
        )
        markers |= {text: True for text in (*named.values(), *map(_content, listed)) if text in ids}
        lines = [line.strip(" \t") for line in merges.split("\n")]
        if not any(lines):
            raise ModelError(f"merges.txt in {self.path} is empty; fetch it again")
        lines = [line for line in lines if line and not line.startswith("#version")]
        tokenizer = byte_level_bpe(ids, lines, SPLITTINGS[kind])
        if self._config.get("add_prefix_space"):
            raise ModelError(f"{self.path} sets add_prefix_space, which needs a tokenizer.json")
        bos = named["bos_token"] if self._config.get("add_bos_token") else None
        add_markers(tokenizer, {text: bool(special) for text, special in markers.items()}, bos)
        return str(tokenizer.to_str())

    def _eos_ids(self, name: str) -> list[int]:
        value = self._folder.json(name).get("eos_token_id", [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int and token < 2**32 for token in ids):
            raise ModelError(f"{self.path / name}: eos_token_id must be ids, not {value!r}")
        return [token for token in ids if token >= 0]  # Some write -1 for none.


def _by_name(templates: object) -> dict[str, object]:
    if isinstance(templates, list) and all(isinstance(each, dict) for each in templates):
        return {str(each.get("name")): each.get("template") for each in templates}
    return templates if isinstance(templates, dict) else {"default": templates}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
