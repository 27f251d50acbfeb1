"""One grammar for a whole reply: its reasoning, its tool calls, and the shape of its answer."""

import json
import re
from contextlib import suppress
from typing import Any

from llguidance import grammar_from, regex_to_lark
from llguidance.gbnf_to_lark import is_lark_syntax
from pydantic_core import from_json

from baton.frontend.text.grammar import json_schemas, precheck
from baton.frontend.text.output import reasoning
from baton.frontend.text.output.reasoning import Thinking
from baton.frontend.text.request import Json, StructuredOutput, Tool, ToolOptions
from baton.frontend.text.tool_formats import ToolFormat
from baton.runtime.errors import RequestError, one_line
from baton.runtime.grammars import Grammars
from baton.runtime.requests import PlainGrammar

MAX_CHARACTERS = 256 << 10

# Left free, blank space is something that a model can write for ever.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


class GrammarWriter:
    """Use it once. It blocks, and raises `RequestError` for what cannot be enforced."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._rules = ["ANY: /(?s:.*)/", "SPACE: /[ \\n]{1,2}/"]
        self._parts: list[tuple[Json, str]] = []  # Grammars within, each with the field to blame.

    def write(
        self,
        shape: StructuredOutput | None,
        toolbox: ToolOptions | None,
        form: ToolFormat,
        thinking: Thinking | None,
        prefix: str = "",
    ) -> str:
        """Without a shape, there must be a toolbox. The reply goes on from `prefix`."""
        ways = []
        if toolbox:
            ways.append(self._calls(toolbox, form, may_talk=not (toolbox.must_call or shape)))
        if shape and not (toolbox and toolbox.must_call):
            ways.append(self._part(_shape_grammar(shape), shape.param))
        self._rules += [f"answer: {' | '.join(ways)}", f"start: {self._thought(thinking)} answer"]
        main = {"name": "main", "lark_grammar": "\n".join(self._rules)}
        grammar = json.dumps(whole := {"grammars": [main, *(part for part, _ in self._parts)]})
        param = shape.param if shape else "tools"
        if len(grammar) > MAX_CHARACTERS:
            size = f"{len(grammar):,} characters; the limit is {MAX_CHARACTERS:,}"
            raise RequestError(f"{param} makes a grammar of {size}", param)
        parts = [(json.dumps({"grammars": [part]}), blamed) for part, blamed in self._parts]
        if not precheck.survives([part for part, _ in parts]):
            problem = f"nests too deeply, or takes over {precheck.TIMEOUT_S} s to compile"
            raise RequestError(f"{param} {problem}", param)
        if prefix:
            grammar = json.dumps(whole | {"prefix": self._split(prefix, form if toolbox else None)})
        try:
            self._grammars.check(grammar)
        except RequestError:
            for part, blamed in parts:
                self._check(part, blamed)
            self._check(grammar, param)
        return grammar

    def _check(self, grammar: str, param: str) -> None:
        try:
            self._grammars.check(grammar)
        except RequestError as error:
            raise RequestError(f"{param} cannot be enforced: {error}", param) from error

    def _thought(self, thinking: Thinking | None) -> str:
        if thinking is None:
            return ""
        rest = f"{self._text_up_to(reasoning.CLOSE)} SPACE?"
        return rest if thinking == "begun" else f"({self._mark(reasoning.OPEN)} {rest})?"

    def _calls(self, toolbox: ToolOptions, form: ToolFormat, may_talk: bool) -> str:
        calls = [
            self._call(tool, form, f"tools[{index}]", tool.is_strict or toolbox.must_call)
            for index, tool in enumerate(toolbox.tools)
            if toolbox.forced_name in (None, tool.name)
        ]
        self._rules.append(f"call: {' | '.join(calls)}")
        opener = self._mark(form.opener)

        def repeated(one: str, between: str) -> str:
            return f"{one} ({between} {one})*" if toolbox.allows_several else one

        if form.is_bare:
            rest = f"{opener}? " + repeated("call", '"; "')
            if not may_talk:
                return rest
            tagged = f"/(?s:.*){re.escape(form.opener)}(?s:.*)/"
            self._rules.append(f"TALK: /[^{{ \\n](?s:.*)/ & ~{tagged}")
            return f"{rest} | TALK"
        if form.closer:
            rest = repeated(f'"\\n" call "\\n" {self._mark(form.closer)}', f'"\\n" {opener}')
        elif form.is_listed:
            rest = '" "? "[" ' + repeated("call", '", "') + ' "]"'
        else:
            rest = repeated("call", opener)
        return f"ANY | {self._text_up_to(form.opener)} {rest}" if may_talk else f"{opener} {rest}"

    def _call(self, tool: Tool, form: ToolFormat, param: str, is_bound: bool) -> str:
        schema: Json = {"type": "object"}
        if is_bound:
            schema |= tool.parameters or {"properties": {}}
            if _lists_all_properties(schema):
                schema.setdefault("additionalProperties", False)  # No function wants any.
        arguments = self._part(_json_grammar(schema, param), param)
        if form.name_end:
            return f"{json.dumps(tool.name)} {self._mark(form.name_end)} {arguments}"
        head = f'{{"name": {json.dumps(tool.name)}, "{form.arguments_key}": '
        return f'{json.dumps(head)} {arguments} "}}"'

    def _part(self, grammar: Json, param: str) -> str:
        self._parts.append((grammar | {"name": (name := f"part{len(self._parts)}")}, param))
        return f"@{name}"

    def _mark(self, text: str) -> str:
        """As a special token where it is one, since no text matches those."""
        token = self._special_token(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def _special_token(self, text: str) -> int | None:
        vocabulary = self._grammars.vocabulary()
        tokens = vocabulary.tokenize_str(text, parse_special=True)
        return tokens[0] if len(tokens) == 1 and vocabulary.is_special_token(tokens[0]) else None

    def _split(self, prefix: str, form: ToolFormat | None) -> list[str | int]:
        """Into texts, and those marks of a call that are special tokens."""
        if form is None:
            return [prefix]
        marks = "|".join(map(re.escape, filter(None, (form.opener, form.name_end))))
        parts: list[Any] = re.split(f"({marks})", prefix)
        parts[1::2] = [m if (t := self._special_token(m)) is None else t for m in parts[1::2]]
        return parts

    def _text_up_to(self, text: str) -> str:
        if not (mark := self._mark(text)).startswith('"'):
            return f"ANY {mark}"
        self._rules.append(f"{(name := f'until{len(self._rules)}')}[lazy]: ANY {mark}")
        return name


def plain_shape(shape: StructuredOutput, prefix: str) -> PlainGrammar | None:
    """Of one that a grammar has been written for. Only a choice can be cut to follow a prefix."""
    match shape.kind:
        case "choice":
            rests = [text[len(prefix) :] for text in shape.content if text.startswith(prefix)]
            return PlainGrammar("choice", json.dumps(rests))
        case _ if prefix:
            return None
        case "json":
            schema = json_schemas.with_real_dates(_read_schema(shape))
            return PlainGrammar("json_schema", json.dumps(schema))
        case "regex":
            return PlainGrammar("regex", shape.content)
        case "grammar":
            return PlainGrammar("lark" if is_lark_syntax(shape.content) else "gbnf", shape.content)


def _lists_all_properties(schema: Json) -> bool:
    """Whether `properties` has every one that the schema may call for."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"} or not isinstance(listed, dict):
        return False
    least = schema.get("minProperties", 0)
    has_enough = isinstance(least, int) and least <= len(listed)
    return has_enough and isinstance(required, list) and all(str(k) in listed for k in required)


def _shape_grammar(shape: StructuredOutput) -> Json:
    if shape.kind == "json":
        return _json_grammar(_read_schema(shape), shape.param)
    if len(str(shape.content)) > MAX_CHARACTERS:
        problem = f"{shape.param} is over the limit of {MAX_CHARACTERS:,} characters"
        raise RequestError(problem, shape.param)
    if shape.kind == "choice":
        texts = (json.dumps(text, ensure_ascii=False) for text in shape.content)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(texts)}"}
    if shape.kind == "regex":  # Left alone, `\d` would take the digits of every script.
        return {"lark_grammar": f"start: /{regex_to_lark(shape.content, 'd')}/"}
    try:
        return {"lark_grammar": grammar_from("grammar", shape.content)}
    except ValueError as error:
        raise RequestError(f"{shape.param}: {one_line(error)[:500]}", shape.param) from error


def _read_schema(shape: StructuredOutput) -> Json:
    """vLLM's clients may send it as text."""
    schema = shape.content
    with suppress(ValueError):
        schema = from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise RequestError(f"{shape.param} must be a JSON Schema, which is an object", shape.param)
    return schema


def _json_grammar(schema: Json, param: str) -> Json:
    try:
        narrowed, options = json_schemas.for_llguidance(schema)
    except ValueError as error:
        raise RequestError(f"{param} cannot be enforced: {error}", param) from error
    return {"json_schema": narrowed | {"x-guidance": _JSON_OPTIONS | options}}
