"""llguidance, for one tokenizer. Every method blocks."""

import json
import re
import threading
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from baton.runtime.errors import RequestError, one_line
from baton.runtime.text_files import TextFiles

_NUM_KEPT = 16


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
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Much of the work, and some errors, wait for the first mask.
        if problems := [matcher.get_error()] * matcher.is_error() or matcher.get_grammar_warnings():
            raise RequestError(" ".join(problems[0].split())[:500])
        return matcher


@lru_cache(2)  # In one process, the engine and the text layer share it.
def _read(tokenizer: Tokenizer, num_token_ids: int, eos_token_ids: frozenset[int]) -> LLTokenizer:
    ends = sorted(id_ for id_ in eos_token_ids if id_ < num_token_ids)
    return LLTokenizer(tokenizer.to_str(), num_token_ids, ends or None)


def as_lark(grammar: str) -> str:
    """One in llguidance's JSON form, as a single text with its parts written into it."""
    main, *parts = json.loads(grammar)["grammars"]
    # A part is named by a word that starts with @, outside any string.
    rules = [re.sub(r'("(?:\\.|[^"\\])*")|@(?=part\d)', r"\1", main["lark_grammar"])]
    for part in parts:
        schema, lark = part.get("json_schema"), part.get("lark_grammar")
        body = f"%json {json.dumps(schema)}" if lark is None else f"%lark {{\n{lark}\n}}"
        rules.append(f"{part['name']}: {body}")
    return "\n".join(rules)
