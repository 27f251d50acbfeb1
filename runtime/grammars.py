"""llguidance, for one tokenizer. Every method blocks.

A grammar is Lark, or in llguidance's JSON form. Under `prefix`, the latter may list the texts and
special tokens that the prompt ends in, and that the reply goes on from.
"""

import json
import re
import threading
import time
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from baton.runtime.errors import RequestError, one_line
from baton.runtime.model_files.text_files import TextFiles

_NUM_KEPT = 16
_PREFIX_TIME_S = 10  # An ambiguous grammar takes ever longer for each token.


class Grammars:
    def __init__(self, files: TextFiles) -> None:
        """Reading the vocabulary holds the GIL for long, so it cannot wait for a request."""
        self._lock, self._compiled = threading.Lock(), lru_cache(_NUM_KEPT)(self._compile)
        self._vocabulary: LLTokenizer | str
        try:
            self._vocabulary = _read(files.tokenizer, files.num_token_ids, files.eos_token_ids)
        except ValueError as error:
            self._vocabulary = f"this model's tokenizer cannot be constrained: {one_line(error)}"

    def vocabulary(self) -> LLTokenizer:
        """Raises `RequestError` if llguidance cannot read this kind of tokenizer."""
        if isinstance(self._vocabulary, str):
            raise RequestError(self._vocabulary)
        return self._vocabulary

    def check(self, grammar: str) -> None:
        """Raises `RequestError` unless all of it can be enforced."""
        self._compiled(grammar)

    def matcher(self, grammar: str) -> LLMatcher:
        """At its start, for one sequence."""
        compiled = self._compiled(grammar)
        with self._lock:
            return compiled.deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        prefix = []
        if grammar.startswith("{") and "prefix" in (whole := json.loads(grammar)):
            prefix = whole.pop("prefix")
            grammar = json.dumps(whole)
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Much of the work, and some errors, wait for the first mask.
        if problems := [matcher.get_error()] * matcher.is_error() or matcher.get_grammar_warnings():
            raise RequestError(" ".join(problems[0].split())[:500])
        self._advance(matcher, prefix)
        return matcher

    def _advance(self, matcher: LLMatcher, prefix: list[str | int]) -> None:
        vocabulary, deadline_s = self.vocabulary(), time.thread_time() + _PREFIX_TIME_S
        tokens = [t for part in prefix for t in self._tokens_of(part)]
        for count, token in enumerate(tokens):
            if not matcher.consume_token(token):
                text = vocabulary.decode_str(tokens[: count + 1])
                raise RequestError(f"the message to continue breaks it, at {text[-40:]!r}")
            if time.thread_time() > deadline_s:
                raise RequestError(f"the message to continue takes over {_PREFIX_TIME_S} s to read")

    def _tokens_of(self, part: str | int) -> list[int]:
        """Greedily, since a tokenizer may normalize a text, or put a space before it."""
        return [part] if isinstance(part, int) else self.vocabulary().greedy_tokenize(part)


@lru_cache(2)  # In one process, the engine and the text layer share it.
def _read(tokenizer: Tokenizer, num_token_ids: int, eos_token_ids: frozenset[int]) -> LLTokenizer:
    ends = sorted(id_ for id_ in eos_token_ids if id_ < num_token_ids)
    return LLTokenizer(tokenizer.to_str(), num_token_ids, ends or None)


def as_lark(grammar: str) -> str:
    """One in llguidance's JSON form, as a single text with its parts written into it."""
    if "prefix" in (whole := json.loads(grammar)):
        raise RequestError(
            "this engine cannot begin a grammar in the middle of a message; "
            "leave out the assistant's last message, or the constraint"
        )
    main, *parts = whole["grammars"]
    # A part is named by a word that starts with @, outside any string.
    rules = [re.sub(r'("(?:\\.|[^"\\])*")|@(?=part\d)', r"\1", main["lark_grammar"])]
    for part in parts:
        schema, lark = part.get("json_schema"), part.get("lark_grammar")
        body = f"%json {json.dumps(schema)}" if lark is None else f"%lark {{\n{lark}\n}}"
        rules.append(f"{part['name']}: {body}")
    return "\n".join(rules)
