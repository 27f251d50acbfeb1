"""Texts and pairs of texts as an encoder's inputs. It takes time: keep it off the event loop."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from baton.runtime.cards import ModelCard
from baton.runtime.embeddings import EncoderInput
from baton.runtime.errors import ContextLengthExceeded, RequestError

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 20  # Of a request's inputs together.

_CHARACTERS_PER_TOKEN = 64  # Prose has about 4. A text is read no further than this allows.
_TEXTS_AT_ONCE = 32
_SEND_TEXT = "send text (in LangChain, set check_embedding_ctx_length=False)"
_ADVICE = "shorten it, or set truncate_prompt_tokens to -1"


class EncoderInputBuilder:
    """For one request. `truncate_to` is its `truncate_prompt_tokens`."""

    def __init__(self, tokenizer: Tokenizer, model: ModelCard, truncate_to: int | None) -> None:
        assert model.encoder
        self._tokenizer, self._model, self._encoder = tokenizer, model, model.encoder
        self._truncates = truncate_to is not None
        self._limit = model.max_model_len if truncate_to in (None, -1) else truncate_to or 0
        # A sample shows where this tokenizer puts its special tokens, and their types.
        sample = tokenizer.encode("a", "a" if model.encoder.task == "rerank" else None)
        self._marks: list[list[int]] = [[], [], []]  # Before each text, and after the last.
        place = 0
        for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                self._marks[place].append(token)
            else:
                place = text + 1
        self._has_types = 1 in sample.type_ids
        self._num_marks = sum(map(len, self._marks))
        if self._truncates and not self._num_marks < self._limit <= model.max_model_len:
            raise RequestError(
                f"truncate_prompt_tokens must be -1, or from {self._num_marks + 1} to "
                f"{model.max_model_len} for this model",
                "truncate_prompt_tokens",
            )

    def texts(self, texts: Sequence[str]) -> list[EncoderInput]:
        each = self._tokenize(texts, "input[{}]", self._encoder.prompt)
        return _bounded((self._join(ids, [], f"input[{i}]") for i, ids in enumerate(each)), "input")

    def pairs(self, query: str, documents: Sequence[str]) -> list[EncoderInput]:
        (first,) = self._tokenize([query], "query", self._encoder.prompt)
        if len(first) + self._num_marks > self._limit and not self._truncates:
            raise self._too_long("query", len(first) + self._num_marks)
        each = enumerate(self._tokenize(documents, "documents[{}]"))
        return _bounded((self._join(first, ids, f"documents[{i}]") for i, ids in each), "documents")

    def token_lists(self, lists: Sequence[Sequence[int]]) -> list[EncoderInput]:
        """They are taken as they are, with no special tokens added."""
        return _bounded((self._given(ids, f"input[{i}]") for i, ids in enumerate(lists)), "input")

    def _given(self, ids: Sequence[int], param: str) -> EncoderInput:
        if ids and not 0 <= min(ids) <= max(ids) < self._model.vocab_size:
            raise RequestError(
                f"{param} has a token id outside this model's 0 to {self._model.vocab_size - 1}; "
                f"{_SEND_TEXT}",
                param,
            )
        if len(ids) > self._limit and not self._truncates:
            raise self._too_long(param, len(ids))
        # Another tokenizer's ids would be embedded as other words, and nobody could tell.
        if ids and (start := self._marks[0]) and list(ids[: len(start)]) != start:
            raise RequestError(
                f"{param} does not begin with {start}, as this model's token ids do; {_SEND_TEXT}",
                param,
            )
        return _input(ids[: self._limit], self._limit, param)

    def _tokenize(self, texts: Sequence[str], param: str, prompt: str = "") -> Iterator[list[int]]:
        most = _CHARACTERS_PER_TOKEN * self._model.max_model_len
        for index, text in enumerate(texts):
            if len(text) > most and not self._truncates:
                name = param.format(index)
                problem = f"{name} has {len(text):,} characters; the limit is {most:,}; {_ADVICE}"
                raise ContextLengthExceeded(problem, name)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = [prompt + text[:most] for text in texts[start : start + _TEXTS_AT_ONCE]]
            if self._encoder.lowercases:
                some = [text.lower() for text in some]
            for encoding in self._tokenizer.encode_batch_fast(some, add_special_tokens=False):
                yield encoding.ids

    def _join(self, first: list[int], second: list[int], param: str) -> EncoderInput:
        room = self._limit - self._num_marks
        if len(first) + len(second) > room:
            if not self._truncates:
                raise self._too_long(param, len(first) + len(second) + self._num_marks)
            # The longer text gives way, down to half of the room, as in `tokenizers`.
            shorter = min(len(first), len(second), room // 2)
            num_first = room - shorter if len(first) > len(second) else shorter
            first, second = first[:num_first], second[: room - num_first]
        before, between, after = self._marks
        head = before + first + between
        return _input(head + second + after, len(head) if self._has_types else self._limit, param)

    def _too_long(self, param: str, num_tokens: int) -> ContextLengthExceeded:
        what = f"{param} with the query" if param.startswith("documents") else param
        problem = f"{what} has {num_tokens:,} tokens; this model takes {self._limit:,}; {_ADVICE}"
        return ContextLengthExceeded(problem, param)


def _input(tokens: Sequence[int], second_from: int, param: str) -> EncoderInput:
    if not tokens:
        raise RequestError(f"{param} has no tokens", param)
    return EncoderInput(np.array(tokens, np.uint32), second_from)


def _bounded(inputs: Iterable[EncoderInput], param: str) -> list[EncoderInput]:
    kept, num_tokens = [], 0
    for each in inputs:
        kept.append(each)
        if (num_tokens := num_tokens + len(each.tokens)) > MAX_TOKENS:
            problem = f"{param} is over the limit of {MAX_TOKENS:,} tokens in all; send it in parts"
            raise RequestError(problem, param)
    return kept
