"""Reads the special and added tokens from a tokenizer's side files, with transformers' rules."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, RootModel
from tokenizers import AddedToken, Tokenizer

from baton.runtime.model_files.config import parse_config
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.tokenizer_classes import CLASSES, PLAIN, Options, class_name

_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
# Those that the vocabulary lacks get new ids in this order.
_STANDARD_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class _Token(BaseModel, frozen=True):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    special: bool = False
    normalized: bool | None = None  # By default, only non-special tokens are normalized.

    def as_special(self) -> "_Token":
        return self.model_copy(update={"special": True})

    def added(self) -> AddedToken:
        return AddedToken(**self.model_dump(exclude_none=True))


def _as_token_dict(token: object) -> object:
    return {"content": token, "special": True} if isinstance(token, str) else token


_SpecialToken = Annotated[_Token, BeforeValidator(_as_token_dict)]


class _Lists(BaseModel):
    added_tokens_decoder: dict[NonNegativeInt, _Token] | None = None
    additional_special_tokens: list[_SpecialToken] | None = None
    extra_special_tokens: list[_SpecialToken] | None = None


class _AddedIds(BaseModel):
    ids: dict[str, NonNegativeInt]


class TokenizerConfig:
    def __init__(self, folder: ModelFolder) -> None:
        values = folder.json(_CONFIG, keeps_nulls=True)  # A null cancels the class's default token.
        self.options = parse_config(Options, values, folder.path / _CONFIG)
        self._folder, self.class_name = folder, class_name(self.options, folder.json("config.json"))
        self.class_ = CLASSES.get(self.class_name, PLAIN)
        self._named, lists = _read_tokens(values, folder, _CONFIG)
        # None and an empty list differ: only None lets special_tokens_map.json supply the list.
        listed = lists.extra_special_tokens or lists.additional_special_tokens
        listed = lists.extra_special_tokens if listed is None else listed
        self._declared = lists.added_tokens_decoder
        in_map, map_lists = _read_tokens(folder.json(_MAP, keeps_nulls=True), folder, _MAP)
        eos_tokens = self._named.get("eos_token"), in_map.get("eos_token")
        self.eos_texts = {token.content for token in eos_tokens if token}
        self._listed, self._added = listed or [], dict[int, _Token]()
        if self._declared is None:  # `added_tokens_decoder` supersedes both older files.
            self._named |= in_map
            self._listed += [token.as_special() for token in map_lists.extra_special_tokens or ()]
            # In added_tokens.json, a token that the config gives with flags is not special.
            names = [n for n in _STANDARD_NAMES if n in in_map or isinstance(values.get(n), str)]
            self._added = self._older_added_tokens([*map(self._named.get, names), *self._listed])
            if listed is None and not self._listed:
                self._listed = map_lists.additional_special_tokens or []

    def special_tokens(self) -> dict[str, str]:
        return {name: token.content for name, token in self._with_defaults().items()}

    def added_tokens(self, saved: Tokenizer) -> list[AddedToken]:
        """Returns the tokens that `saved` lacks or has with other flags, in id order."""
        existing = saved.get_added_tokens_decoder()
        in_file = {id_: _Token(**token.__getstate__()) for id_, token in existing.items()}
        named, listed = self._with_defaults().values(), self._listed
        by_id = self._added | in_file if self._declared is None else self._declared
        declared = {token.content: token for _, token in sorted(by_id.items())}
        tokens = dict(declared)
        special = [declared.get(token.content, token).as_special() for token in named]
        others = [token for token in listed if token.content not in declared]
        tokens |= {token.content: token for token in dict.fromkeys([*special, *others])}
        if self.class_.resets_special_tokens:
            for token in *named, *listed:
                tokens[token.content] = _Token(content=token.content, special=True)
        states = {token.content: token.__getstate__() for token in existing.values()}
        wanted = (token.added() for token in tokens.values() if token.content)
        return [token for token in wanted if token.__getstate__() != states.get(token.content)]

    def _with_defaults(self) -> dict[str, _Token]:
        defaults = {name: _Token(content=text) for name, text in self.class_.special_tokens.items()}
        named = dict.fromkeys(_STANDARD_NAMES) | defaults | self._named
        return {name: token for name, token in named.items() if token}

    def _older_added_tokens(self, special_tokens: list[_Token | None]) -> dict[int, _Token]:
        special = {token.content for token in special_tokens if token}
        values = {"ids": self._folder.json(_ADDED, keeps_nulls=True)}
        ids = parse_config(_AddedIds, values, self._folder.path / _ADDED).ids
        return {
            id_: _Token(content=text, special=text in special, normalized=text not in special)
            for text, id_ in ids.items()
        }


def _read_tokens(
    values: Mapping[str, Any], folder: ModelFolder, name: str
) -> tuple[dict[str, _Token | None], _Lists]:
    """Returns one file's named tokens, such as "eos_token", and its lists of unnamed ones."""
    named = {
        key: value
        for key, value in values.items()
        if key in _STANDARD_NAMES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    if isinstance(extra := values.get("extra_special_tokens"), dict):
        named, values = named | extra, {**values, "extra_special_tokens": None}
    tokens = parse_config(RootModel[dict[str, _SpecialToken]], named, folder.path / name).root
    return {key: tokens.get(key) for key in named}, parse_config(_Lists, values, folder.path / name)
