"""What a GGUF file says of text: its tokenizer, template, special tokens and sampling."""

import re
from enum import IntEnum
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt
from tokenizers import Tokenizer

from baton.runtime.errors import ModelError, one_line
from baton.runtime.model_files.config import parse_config, with_prefix
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.vocabularies import (
    SPLITTINGS,
    add_markers,
    byte_level_bpe,
    implied_merges,
    sentencepiece_bpe,
    surround,
)

# A file names one end where the original may have had several. llama.cpp stops at these too.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
_FILLER = re.compile(r"\[PAD\d+\]")  # Stands for a row that the original tokenizer had no use for.
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_OFFER = "give --tokenizer the hub id or folder of the original model"


class _Kind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)


class _Vocabulary(BaseModel):
    model: str | None = None
    pre: str | None = None
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[Annotated[float, Field(allow_inf_nan=False)]] = []
    merges: list[str] = []
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    eot_token_id: NonNegativeInt | None = None
    eom_token_id: NonNegativeInt | None = None
    unknown_token_id: NonNegativeInt | None = None
    padding_token_id: NonNegativeInt | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True


class GgufText:
    def __init__(self, model: GgufModel) -> None:
        self.path, self._metadata = model.path, model.metadata
        values = with_prefix(model.metadata, "tokenizer.ggml.")
        self._vocabulary = vocabulary = parse_config(_Vocabulary, values, model.path)
        self._tokens = tokens = vocabulary.tokens
        while tokens and _FILLER.fullmatch(tokens[-1]):
            tokens.pop()
        self._kinds = dict(zip(tokens, vocabulary.token_type, strict=False))

    def chat_templates(self) -> list[dict[str, object]]:
        named = with_prefix(self._metadata, "tokenizer.chat_template.")
        return [{"default": self._metadata.get("tokenizer.chat_template")} | named]

    def sampling_defaults(self) -> dict[str, object]:
        values = with_prefix(self._metadata, "general.sampling.")
        return {_SAMPLING_NAMES.get(name, name): value for name, value in values.items()}

    def _special_tokens(self) -> dict[str, str]:
        own = self._vocabulary
        ids = {"bos": own.bos_token_id, "eos": own.eos_token_id}
        ids |= {"unk": own.unknown_token_id, "pad": own.padding_token_id}
        known = {name: id_ for name, id_ in ids.items() if id_ in range(len(self._tokens))}
        return {f"{name}_token": self._tokens[id_ or 0] for name, id_ in known.items()}

    def eos_ids(self, tokenizer: Tokenizer) -> list[int]:
        own = self._vocabulary
        named = own.eos_token_id, own.eot_token_id, own.eom_token_id
        ends = {text for text in _ENDS if self._kinds.get(text) == _Kind.CONTROL}
        return [id_ for id_, text in enumerate(self._tokens) if id_ in named or text in ends]

    def fits(self, tokenizer: Tokenizer) -> bool:
        """Whether another tokenizer could be this model's. Converters respell a few tokens."""
        alike = sum(tokenizer.id_to_token(id_) == text for id_, text in enumerate(self._tokens))
        return alike >= 0.9 * len(self._tokens)

    def tokenizer(self) -> tuple[str, dict[str, str]]:
        try:
            tokenizer, adds_bos = self._bare_tokenizer()
            kinds = _Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED
            markers = {t: k != _Kind.USER_DEFINED for t, k in self._kinds.items() if k in kinds}
            if self._vocabulary.add_bos_token is not None:
                adds_bos = self._vocabulary.add_bos_token
            add_markers(tokenizer, markers)
            named = self._special_tokens()
            eos = named.get("eos_token") if self._vocabulary.add_eos_token else None
            surround(tokenizer, named.get("bos_token") if adds_bos else None, eos)
            return str(tokenizer.to_str()), named
        except ModelError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower.
            problem = one_line(error)
            raise ModelError(
                f"the tokenizer in {self.path} is damaged ({problem}); {_OFFER}"
            ) from error

    def _bare_tokenizer(self) -> tuple[Tokenizer, bool]:
        """And whether its kind usually adds a BOS."""
        own, ids = self._vocabulary, {text: id_ for id_, text in enumerate(self._tokens)}
        if own.model == "llama" and ids:
            scored = zip(self._tokens, own.scores[: len(self._tokens)], strict=True)
            scores = {t: s for t, s in scored if self._kinds.get(t, _Kind.NORMAL) == _Kind.NORMAL}
            if len(set(scores.values())) < 2:  # Its converter had no SentencePiece file to read.
                raise ModelError(f"the tokenizer in {self.path} has no scores; {_OFFER}")
            unknown = self._special_tokens().get("unk_token")
            return sentencepiece_bpe(
                ids, implied_merges(scores), unknown, own.add_space_prefix
            ), True
        if own.model != "gpt2" or not ids:
            kind = f"a tokenizer of the kind {own.model!r:.40}" if ids else "no tokenizer"
            raise ModelError(f"{self.path} has {kind}, and not BPE or SentencePiece; {_OFFER}")
        if (splitting := SPLITTINGS.get(own.pre or "")) is None:
            named = f"the pre-tokenizer {own.pre!r:.40}" if own.pre else "no pre-tokenizer"
            raise ModelError(
                f"{self.path} names {named}, and not one of {', '.join(SPLITTINGS)}; {_OFFER}"
            )
        return byte_level_bpe(ids, own.merges, splitting), splitting.adds_bos
