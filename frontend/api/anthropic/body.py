"""Request bodies of Anthropic's Messages API, and of its `count_tokens` route."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field, Tag, field_validator

from baton.frontend.api import chat, fields
from baton.frontend.api.body import Body
from baton.frontend.api.fields import AsList, AsText, Fields, Items, tagged_by
from baton.frontend.api.openai.body import CHAT_ONLY, SCHEMA_FIELDS, TextPart
from baton.frontend.text.request import Chat, GenerationRequest, Json, StructuredOutput, Tool
from baton.runtime.errors import RequestError

Text = Annotated[AsList[TextPart] | AsText[str], tagged_by()]
_EXAMPLE: Json = {"messages": [{"role": "user", "content": "Hello!"}]}


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


ContentBlock = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[ToolUse, Tag("<tool_use>")]
    | Annotated[ToolResult, Tag("<tool_result>")]
    | Annotated[ThinkingBlock, Tag("<thinking>")]
    | Annotated[ThinkingBlock, Tag("<redacted_thinking>")],
    fields.tagged_by_type("text", "tool_use", "tool_result", "thinking"),
]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[AsList[ContentBlock] | AsText[str], tagged_by()]

    def for_template(self) -> Iterator[Json]:
        """Each tool result becomes a `tool` message, ahead of the rest of the turn."""
        if isinstance(blocks := self.content, str):
            yield {"role": self.role, "content": blocks}
            return
        results = [block for block in blocks if isinstance(block, ToolResult)]
        for each in results:
            yield chat.tool_result(each.tool_use_id, each.content)
        calls = [
            chat.past_tool_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUse)
        ]
        reasoning = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        optional = {"tool_calls": calls, "reasoning_content": reasoning}
        if len(results) < len(blocks) or not blocks:
            text = chat.join_text([block for block in blocks if isinstance(block, TextPart)])
            yield {"role": self.role, "content": text} | {k: v for k, v in optional.items() if v}


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: chat.ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    PATH: ClassVar = "output_config."
    INSTEAD: ClassVar = dict.fromkeys(["type", "schema", "json_schema"], "output_config.format")

    format: OutputFormat | None = None


class CountTokensBody(Fields):
    UNSUPPORTED: ClassVar = {"mcp_servers": ([],), "container": ()}
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: fields.ModelName = None
    messages: Items[Turn] = Field(min_length=1)
    system: Text = ""
    tools: Items[ClientTool] = Field([], max_length=fields.MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    """Sets the template's `enable_thinking`. The budget is not enforced."""
    chat_template_kwargs: chat.TemplateKwargs = {}

    _limit = field_validator("messages", "system", mode="before")(chat.limit_messages)

    def to_chat(self) -> Chat:
        """If the last turn is the assistant's, the model continues it."""
        choice, system = self.tool_choice, chat.join_text(self.system)
        if choice.type == "tool" and not choice.name:
            raise RequestError("a tool_choice of type tool needs a name", "tool_choice.name")
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (message for turn in self.messages for message in turn.for_template())
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        mode = "required" if choice.type in ("any", "tool") else choice.type
        forced_name = choice.name if choice.type == "tool" else None
        is_thinking = self.thinking and self.thinking.type != "disabled"
        last = messages[-1]
        return Chat(
            messages,
            chat.tool_options(tools, mode, forced_name, not choice.disable_parallel_tool_use),
            chat.template_kwargs(self.chat_template_kwargs, enable_thinking=is_thinking),
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        )


class MessagesBody(CountTokensBody, Body):
    UNSUPPORTED: ClassVar = CHAT_ONLY | CountTokensBody.UNSUPPORTED | {"top_logprobs": (0,)}
    INSTEAD: ClassVar = {
        **dict.fromkeys(SCHEMA_FIELDS - {"output_config", "output_format"}, "output_config.format"),
        **dict.fromkeys(["max_completion_tokens", "max_output_tokens"], "max_tokens"),
        "stop": "stop_sequences",
        "reasoning_effort": "thinking",
    }
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE | {"max_tokens": 64}]})

    max_tokens: int = Field(ge=1)
    """A value past the context is no error: the reply ends there."""
    stop_sequences: fields.Stops = []
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def to_generation_request(self) -> GenerationRequest:
        given = self.output_config.format or self.output_format
        param = "output_config.format" if self.output_config.format else "output_format"
        constraint = StructuredOutput("json", given.schema_, param) if given else None
        return self._build_request(
            prompts=[self.to_chat()],
            param="messages",
            # The field is required, so clients often send a value meant for a longer context.
            soft_max_tokens=self.max_tokens,
            stop_strings=self.stop_sequences,
            structured_output=constraint,
        )
