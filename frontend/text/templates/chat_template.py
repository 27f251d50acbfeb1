"""Chat templates, rendered as transformers renders them. They come with models: hence a sandbox."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Node, Scope
from jinja2.parser import Parser

from baton.frontend.text import tool_formats
from baton.frontend.text.output import reasoning
from baton.frontend.text.request import Chat, Message, Tool
from baton.frontend.text.templates import message_rewrites, omissions, provenance
from baton.frontend.text.templates.capabilities import TemplateCapabilities
from baton.frontend.text.templates.sandbox import Sandbox, allowing
from baton.frontend.text.templates.special_tokens import AllowedMarkers
from baton.frontend.text.tool_formats import HERMES, LLAMA, MISTRAL, MISTRAL_NAMED
from baton.runtime.errors import ModelError, RequestError, one_line

_TIME_S, _TIME_PER_MESSAGE_S = 1.0, 0.00025
_CUT = f"{omissions.tag(5_000_000)} "
# Templates make markers of roles, as in `<|user|>`, and a client cannot invent one.
_ROLES = {role: provenance.own(role) for role in ("system", "user", "assistant", "tool")}
# How other families name the markers that a model writes around its reasoning and its calls.
_REPLY_MARKER = re.compile(r"(?i)think|thought|(tool|function).?call|arg.(key|value)|tool.sep")


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        markers: Collection[str] = (),
        is_for_tools: bool = False,
    ) -> None:
        """`markers` are the added tokens. If it `is_for_tools`, it gets them in any format."""
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        environment.globals |= {name: provenance.own(text) for name, text in special_tokens.items()}
        try:
            self._template = environment.compile_metered(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is wrong on line {error.lineno} ({error.message}); "
                "give a correct one with --chat-template"
            ) from error

        names = {node.name for node in environment.parse(source).find_all(Name)}
        self.tool_format = tool_formats.format_of(source) if "tools" in names else None
        if is_for_tools and self.tool_format is None:
            self.tool_format = HERMES
        self._drops_system = self.tool_format == MISTRAL and "[SYSTEM_PROMPT]" not in source
        self.mentions_reasoning = reasoning.CLOSE in source or reasoning.OPEN in source
        form = self.tool_format or HERMES
        others = (each for each in markers if _REPLY_MARKER.search(each) and each in source)
        self._reply_markers = AllowedMarkers(
            {reasoning.OPEN, reasoning.CLOSE, form.opener, form.closer, form.name_end, *others}
        )
        # Without tools and with them: the template's own, and those with calls rearranged for it.
        trial = Chat((), add_generation_prompt=False)
        self._own_habits = [
            TemplateCapabilities(partial(self._run, trial), has) for has in (False, True)
        ]
        self._habits = [
            TemplateCapabilities(partial(self._write, trial), has) for has in (False, True)
        ]

    def render(self, chat: Chat) -> str:
        """The text is traced. Raises `RequestError` rather than leave out a message or a tool."""
        tools = chat.tool_options.tools if chat.tool_options else ()
        messages: Sequence[Message] = list(map(self._with_reply_markers, chat.messages))
        messages = message_rewrites.with_system_placed(
            message_rewrites.with_one_system(messages), self._habits[bool(tools)]
        )
        if chat.continue_final_message:
            content = provenance.concat([messages[-1]["content"], _CUT])
            text = self._write(chat, [*messages[:-1], {**messages[-1], "content": content}], tools)
        else:
            text = self._write(chat, messages, tools)
        prompt = _cut_open(text) if chat.continue_final_message else text
        if not omissions.seems_whole(text, messages, tools):
            omitted = None
            with suppress(RequestError):  # It reads the text that the tags have changed.
                omitted = omissions.first_omitted(partial(self._write, chat), messages, tools)
            if omitted:
                raise RequestError(
                    f"the chat template would leave out {omitted}; "
                    "take that out, or give another template with --chat-template",
                    "messages",
                )
        return prompt

    def _with_reply_markers(self, message: Message) -> Message:
        """A model's own reply keeps the tokens that it wrote. It may have quoted any others."""
        if message["role"] != "assistant":
            return message
        for key in "content", "reasoning_content":
            if (text := message.get(key)) and (marked := self._reply_markers.in_(text)) is not text:
                message = {**message, key: marked}
        return message

    def _write(self, chat: Chat, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """With tools, calls and results in a form that the template shows."""
        form, habits = self.tool_format, self._own_habits[bool(tools)]
        has_calls = any(message.get("tool_calls") for message in messages)
        has_results = any(message["role"] == "tool" for message in messages)
        if form in (None, HERMES):
            is_foreign = form is None and (bool(tools) or has_calls)
            if is_foreign or (has_results and habits.drops_results):
                messages = tool_formats.with_calls_as_text(messages)
                messages, has_calls = tool_formats.with_results_as_text(messages), False
            elif has_calls and habits.drops_calls:
                messages, has_calls = tool_formats.with_calls_as_text(messages), False
            if tools and (is_foreign or habits.drops_tools):
                messages, tools = tool_formats.with_tools_as_text(messages, tools), ()
        elif form == LLAMA:
            messages, has_calls = message_rewrites.with_single_calls(messages), False
        elif form in (MISTRAL, MISTRAL_NAMED):
            messages = message_rewrites.alternating(tool_formats.with_short_ids(messages))
            messages = (
                message_rewrites.with_system_in_user(messages) if self._drops_system else messages
            )
        run = partial(self._run, chat)
        if form and has_calls and habits.drops_text_beside_calls:
            return omissions.write_with_text_before_calls(run, form, messages, tools)
        return run(messages, tools)

    def _run(self, chat: Chat, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        given = {
            "messages": [{**m, "role": _ROLES.get(m["role"], m["role"])} for m in messages],
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "tools": [tool.for_template() for tool in tools] or None,
        }
        try:
            with allowing(_TIME_S + _TIME_PER_MESSAGE_S * (len(messages) + len(tools))):
                return self._template.render({"documents": None, **chat.template_kwargs, **given})
        except Exception as error:  # A template can raise whatever Python can.
            problem = f"the chat template refused these messages: {one_line(error)[:1000]}"
            raise RequestError(problem, "messages") from error


def _cut_open(text: str) -> str:
    """Up to the end of the last message, without the blank space that a template would trim."""
    before, mark, after = text.rpartition(_CUT.strip())
    if not mark:
        problem = "the chat template leaves out the last message, so it cannot be continued"
        raise RequestError(problem, "continue_final_message")
    return text[: len(before if after.startswith(" ") else before.rstrip())]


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
