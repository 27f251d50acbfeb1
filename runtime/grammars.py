"""Compiles and caches llguidance grammars for one tokenizer. Every method blocks.

A grammar is Lark text, or in llguidance's JSON form. Baton adds the key `prefix` to that form: the
texts and special token ids at the end of the prompt that the grammar has to consume first.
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

_CACHE_SIZE = 16
_PREFIX_TIME_S = 10  # With an ambiguous grammar, each token takes longer than the one before.


class Grammars:
    def __init__(self, files: TextFiles) -> None:
        self._lock, self._compiled = threading.Lock(), lru_cache(_CACHE_SIZE)(self._compile)
        self._vocabulary: LLTokenizer | str  # A string says why llguidance cannot read it.
        try:  # This holds the GIL for a long time, so it is done before any request is served.
            self._vocabulary = _load(files.tokenizer, files.num_token_ids, files.eos_token_ids)
        except ValueError as error:
            self._vocabulary = f"this model's tokenizer cannot be constrained: {one_line(error)}"

    def vocabulary(self) -> LLTokenizer:
        if isinstance(self._vocabulary, str):
            raise RequestError(self._vocabulary)
        return self._vocabulary

    def check(self, grammar: str) -> None:
        """Raises `RequestError` unless the whole grammar can be enforced."""
        self._compiled(grammar)

    def matcher(self, grammar: str) -> LLMatcher:
        """Returns a new matcher for one sequence, positioned after the grammar's prefix."""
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
        matcher.compute_bitmask()  # Much work, and some errors, are deferred to the first mask.
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if problems:
            raise RequestError(" ".join(problems[0].split())[:500])
        self._advance(matcher, prefix)
        return matcher

    def _advance(self, matcher: LLMatcher, prefix: list[str | int]) -> None:
        vocabulary, deadline_s = self.vocabulary(), time.thread_time() + _PREFIX_TIME_S
        # Greedily, since the model's own tokenizer may normalize the text or prepend a space.
        parts = ([p] if isinstance(p, int) else vocabulary.greedy_tokenize(p) for p in prefix)
        tokens = [token for part in parts for token in part]
        for count, token in enumerate(tokens):
            if not matcher.consume_token(token):
                text = vocabulary.decode_str(tokens[: count + 1])
                raise RequestError(f"the message to continue breaks it, at {text[-40:]!r}")
            if time.thread_time() > deadline_s:
                raise RequestError(f"the message to continue takes over {_PREFIX_TIME_S} s to read")


@lru_cache(2)  # An engine and a text layer in the same process share the result.
def _load(tokenizer: Tokenizer, num_token_ids: int, eos_token_ids: frozenset[int]) -> LLTokenizer:
    eos_ids = sorted(id_ for id_ in eos_token_ids if id_ < num_token_ids)
    return LLTokenizer(tokenizer.to_str(), num_token_ids, eos_ids or None)


def as_lark(grammar: str) -> str:
    """Converts a grammar from llguidance's JSON form to one Lark text, for vLLM."""
    if "prefix" in (whole := json.loads(grammar)):
        raise RequestError(
            "this engine cannot begin a grammar in the middle of a message; "
            "leave out the assistant's last message, or the constraint"
        )
    main, *parts = whole["grammars"]
    # Turn each reference such as @part0 into the rule name part0, except inside string literals.
    rules = [re.sub(r'("(?:\\.|[^"\\])*")|@(?=part\d)', r"\1", main["lark_grammar"])]
    for part in parts:
        schema, lark = part.get("json_schema"), part.get("lark_grammar")
        body = f"%json {json.dumps(schema)}" if lark is None else f"%lark {{\n{lark}\n}}"
        rules.append(f"{part['name']}: {body}")
    return "\n".join(rules)
