"""Chat templates, rendered as transformers renders them. They come with models: hence a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser

from baton.frontend.text.sandbox import Sandbox, allowing
from baton.runtime.errors import ModelError, RequestError, one_line

Message = Mapping[str, Any]

_TIME_S, _TIME_PER_MESSAGE_S = 1.0, 0.00025


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, **special_tokens}
        try:
            self._template = environment.compile_metered(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is wrong on line {error.lineno} ({error.message}); "
                "give a correct one with --chat-template"
            ) from error

    def render(self, messages: Sequence[Message]) -> str:
        try:
            with allowing(_TIME_S + _TIME_PER_MESSAGE_S * len(messages)):
                return self._template.render(
                    messages=messages, add_generation_prompt=True, tools=None, documents=None
                )
        except Exception as error:  # A template can raise whatever Python can.
            problem = f"the chat template refused these messages: {one_line(error)[:1000]}"
            raise RequestError(problem, "messages") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
