"""Tokenizes the inputs of embedding and reranking requests. Run it in the `TokenizerPool`."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from baton.runtime.cards import ModelCard
from baton.runtime.embeddings import EncoderInput
from baton.runtime.errors import ContextLengthExceeded, RequestError

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 20  # For all the inputs of one request together.

_MAX_CHARACTERS_PER_TOKEN = 64  # This bounds how much of a text is tokenized. Prose has about 4.
_BATCH_SIZE = 32
_SEND_TEXT = "send text (in LangChain, set check_embedding_ctx_length=False)"
_SHORTEN = "shorten it, or set truncate_prompt_tokens to -1"


class EncoderInputBuilder:
    """Builds the inputs of one request. `truncate_to` is its `truncate_prompt_tokens`."""

    def __init__(self, tokenizer: Tokenizer, model: ModelCard, truncate_to: int | None) -> None:
        assert model.encoder
        self._tokenizer, self._model, self._encoder = tokenizer, model, model.encoder
        self._truncates = truncate_to is not None
        self._limit = model.max_model_len if truncate_to in (None, -1) else truncate_to or 0
        # A sample shows which special tokens go before the first text, after it, and after the
        # second. For BERT they are [CLS], [SEP] and [SEP].
        sample = tokenizer.encode("a", "a" if model.encoder.task == "rerank" else None)
        self._special: list[list[int]] = [[], [], []]
        position = 0
        for token, sequence_id in zip(sample.ids, sample.sequence_ids, strict=True):
            if sequence_id is None:
                self._special[position].append(token)
            else:
                position = sequence_id + 1
        self._has_type_ids = 1 in sample.type_ids
        self._num_special = sum(map(len, self._special))
        if self._truncates and not self._num_special < self._limit <= model.max_model_len:
            raise RequestError(
                f"truncate_prompt_tokens must be -1, or from {self._num_special + 1} to "
                f"{model.max_model_len} for this model",
                "truncate_prompt_tokens",
            )

    def texts(self, texts: Sequence[str]) -> list[EncoderInput]:
        encoded = enumerate(self._tokenize(texts, "input[{}]", self._encoder.prompt))
        return _collect((self._join(ids, [], f"input[{i}]") for i, ids in encoded), "input")

    def pairs(self, query: str, documents: Sequence[str]) -> list[EncoderInput]:
        (first,) = self._tokenize([query], "query", self._encoder.prompt)
        if len(first) + self._num_special > self._limit and not self._truncates:
            raise self._too_long("query", len(first) + self._num_special)
        encoded = enumerate(self._tokenize(documents, "documents[{}]"))
        inputs = (self._join(first, ids, f"documents[{i}]") for i, ids in encoded)
        return _collect(inputs, "documents")

    def token_lists(self, lists: Sequence[Sequence[int]]) -> list[EncoderInput]:
        """Takes token ids as they are, and adds no special tokens."""
        inputs = (self._from_ids(ids, f"input[{i}]") for i, ids in enumerate(lists))
        return _collect(inputs, "input")

    def _from_ids(self, ids: Sequence[int], param: str) -> EncoderInput:
        if ids and not 0 <= min(ids) <= max(ids) < self._model.vocab_size:
            valid = f"this model's 0 to {self._model.vocab_size - 1}"
            raise RequestError(f"{param} has a token id outside {valid}; {_SEND_TEXT}", param)
        if len(ids) > self._limit and not self._truncates:
            raise self._too_long(param, len(ids))
        # Ids from another tokenizer, such as tiktoken, would silently embed the wrong words.
        start, end, _ = self._special
        if ids and list(ids[: len(start)]) != start:
            problem = f"{param} does not begin with {start}, as this model's token ids do"
            raise RequestError(f"{problem}; {_SEND_TEXT}", param)
        has_end = list(ids[len(ids) - len(end) :]) == end
        if ids and not start and not has_end:
            problem = f"{param} does not end with {end}, as this model's token ids do"
            raise RequestError(f"{problem}; {_SEND_TEXT}", param)
        if len(ids) > self._limit:  # As in a text, the end stays: it may be the pooled token.
            ids = [*ids[: self._limit - len(end)], *end] if has_end else ids[: self._limit]
        return _input(ids, self._limit, param)

    def _tokenize(self, texts: Sequence[str], param: str, prompt: str = "") -> Iterator[list[int]]:
        limit = _MAX_CHARACTERS_PER_TOKEN * self._model.max_model_len
        for index, text in enumerate(texts):
            if len(text) > limit and not self._truncates:
                name = param.format(index)
                problem = f"{name} has {len(text):,} characters; the limit is {limit:,}; {_SHORTEN}"
                raise ContextLengthExceeded(problem, name)
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = [prompt + text[:limit] for text in texts[start : start + _BATCH_SIZE]]
            if self._encoder.lowercases:
                batch = [text.lower() for text in batch]
            for encoding in self._tokenizer.encode_batch_fast(batch, add_special_tokens=False):
                yield encoding.ids

    def _join(self, first: list[int], second: list[int], param: str) -> EncoderInput:
        room = self._limit - self._num_special
        if len(first) + len(second) > room:
            if not self._truncates:
                raise self._too_long(param, len(first) + len(second) + self._num_special)
            # As in `tokenizers`' longest_first, the longer text is cut, down to half of the room.
            shorter = min(len(first), len(second), room // 2)
            num_first = room - shorter if len(first) > len(second) else shorter
            first, second = first[:num_first], second[: room - num_first]
        before, between, after = self._special
        head = before + first + between
        second_text_start = len(head) if self._has_type_ids else self._limit
        return _input(head + second + after, second_text_start, param)

    def _too_long(self, param: str, num_tokens: int) -> ContextLengthExceeded:
        what = f"{param} with the query" if param.startswith("documents") else param
        problem = f"{what} has {num_tokens:,} tokens; this model takes {self._limit:,}; {_SHORTEN}"
        return ContextLengthExceeded(problem, param)


def _input(tokens: Sequence[int], second_text_start: int, param: str) -> EncoderInput:
    if not tokens:
        raise RequestError(f"{param} has no tokens", param)
    return EncoderInput(np.array(tokens, np.uint32), second_text_start)


def _collect(inputs: Iterable[EncoderInput], param: str) -> list[EncoderInput]:
    collected, num_tokens = [], 0
    for each in inputs:
        collected.append(each)
        if (num_tokens := num_tokens + len(each.tokens)) > MAX_TOKENS:
            problem = f"{param} is over the limit of {MAX_TOKENS:,} tokens in all; send it in parts"
            raise RequestError(problem, param)
    return collected
