"""Chat templates, rendered as transformers renders them. They come with models: hence a sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Node, Scope
from jinja2.parser import Parser

from baton.frontend.text import reasoning, turns
from baton.frontend.text.ask import Chat
from baton.frontend.text.sandbox import Sandbox, allowing
from baton.frontend.text.tool_formats import (
    LLAMA,
    MISTRAL,
    MISTRAL_NAMED,
    as_plain_text,
    format_of,
    with_short_ids,
)
from baton.runtime.errors import ModelError, RequestError, one_line

_TIME_S, _TIME_PER_MESSAGE_S = 1.0, 0.00025
_CUT = "BATON_CONTINUES_HERE "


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

        names = {node.name for node in environment.parse(source).find_all(Name)}
        self.tool_format = format_of(source) if "tools" in names else None
        self._drops_system = self.tool_format == MISTRAL and "[SYSTEM_PROMPT]" not in source
        self.mentions_reasoning = reasoning.CLOSE in source or reasoning.OPEN in source

    def render(self, chat: Chat) -> str:
        messages = turns.with_one_system(chat.messages)
        tools = chat.toolbox.tools if chat.toolbox else ()
        if self.tool_format is None and (tools or any(m.get("tool_calls") for m in messages)):
            messages, tools = as_plain_text(messages, tools), ()
        elif self.tool_format in (MISTRAL, MISTRAL_NAMED):
            messages = turns.alternating(with_short_ids(messages))
            messages = turns.with_system_in_user(messages) if self._drops_system else messages
        elif self.tool_format == LLAMA:
            messages = turns.with_single_calls(messages)
        if chat.continue_final_message:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _CUT}]
        given = {
            "messages": messages,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "tools": [tool.for_template() for tool in tools] or None,
        }
        try:
            with allowing(_TIME_S + _TIME_PER_MESSAGE_S * (len(messages) + len(tools))):
                text = self._template.render({"documents": None, **chat.variables, **given})
        except Exception as error:  # A template can raise whatever Python can.
            problem = f"the chat template refused these messages: {one_line(error)[:1000]}"
            raise RequestError(problem, "messages") from error
        return _cut_open(text) if chat.continue_final_message else text


def _cut_open(text: str) -> str:
    """Up to the end of the last message, without the blank space that a template would trim."""
    before, mark, after = text.rpartition(_CUT.strip())
    if not mark:
        problem = "the chat template leaves out the last message, so it cannot be continued"
        raise RequestError(problem, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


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
