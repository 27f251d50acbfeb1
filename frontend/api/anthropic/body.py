"""The bodies of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, Tag, field_validator

from baton.frontend.api import fields
from baton.frontend.api.fields import (
    AsList,
    AsText,
    Body,
    Fields,
    Items,
    Stops,
    ToolName,
    by,
    by_type,
)
from baton.frontend.api.openai.body import CHAT_ONLY, SCHEMA_FIELDS, TextPart
from baton.frontend.text.request import (
    MAX_TOOLS,
    Chat,
    GenerationRequest,
    Json,
    Message,
    StructuredOutput,
    Tool,
)
from baton.runtime.errors import RequestError

Text = Annotated[AsList[TextPart] | AsText[str], by()]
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


class Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


ContentBlock = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[ToolUse, Tag("<tool_use>")]
    | Annotated[ToolResult, Tag("<tool_result>")]
    | Annotated[Thought, Tag("<thinking>")]
    | Annotated[Thought, Tag("<redacted_thinking>")],
    by_type("text", "tool_use", "tool_result", "thinking"),
]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[AsList[ContentBlock] | AsText[str], by()]

    def for_template(self) -> Iterator[Message]:
        """Each result is a message of its own, and comes first."""
        if isinstance(blocks := self.content, str):
            yield {"role": self.role, "content": blocks}
            return
        results = [block for block in blocks if isinstance(block, ToolResult)]
        for each in results:
            yield {
                "role": "tool",
                "content": _joined(each.content),
                "tool_call_id": each.tool_use_id,
            }
        calls = [fields.past_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUse)]
        thought = "".join(block.thinking for block in blocks if isinstance(block, Thought))
        more = {"tool_calls": calls, "reasoning_content": thought}
        if len(results) < len(blocks) or not blocks:
            text = _joined([block for block in blocks if isinstance(block, TextPart)])
            yield {"role": self.role, "content": text} | {k: v for k, v in more.items() if v}


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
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
    WITHIN: ClassVar = "output_config."
    INSTEAD: ClassVar = dict.fromkeys(["type", "schema", "json_schema"], "output_config.format")

    format: OutputFormat | None = None


class CountBody(Fields):
    UNSUPPORTED: ClassVar = {"mcp_servers": ([],), "container": ()}
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: str | None = Field(None, max_length=4096)
    messages: Items[Turn] = Field(min_length=1)
    system: Text = ""
    tools: Items[ClientTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = Field(None, description="Its budget is not enforced.")
    chat_template_kwargs: Json = {}

    @field_validator("messages", "system", mode="before")
    @classmethod
    def _count_first(cls, messages: Any) -> Any:
        return fields.count_first(messages, "messages")

    def to_chat(self) -> Chat:
        """A last turn of the assistant's is continued."""
        choice, system = self.tool_choice, _joined(self.system)
        if choice.type == "tool" and not choice.name:
            raise RequestError("a tool_choice of type tool needs a name", "tool_choice.name")
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += (message for turn in self.messages for message in turn.for_template())
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        mode = "required" if choice.type in ("any", "tool") else choice.type
        only = choice.name if choice.type == "tool" else None
        thinks = self.thinking and self.thinking.type != "disabled"
        last = messages[-1]
        return Chat(
            messages,
            fields.toolbox(tools, mode, only, not choice.disable_parallel_tool_use),
            fields.template_variables(self.chat_template_kwargs, enable_thinking=thinks),
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        )


class MessagesBody(CountBody, Body):
    UNSUPPORTED: ClassVar = CHAT_ONLY | CountBody.UNSUPPORTED | {"top_logprobs": (0,)}
    INSTEAD: ClassVar = {
        **dict.fromkeys(SCHEMA_FIELDS - {"output_config", "output_format"}, "output_config.format"),
        **dict.fromkeys(["max_completion_tokens", "max_output_tokens"], "max_tokens"),
        "stop": "stop_sequences",
        "reasoning_effort": "thinking",
    }
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE | {"max_tokens": 64}]})

    max_tokens: int = Field(ge=1, description="The context may cut it short.")
    stop_sequences: Stops = []
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def to_generation_request(self) -> GenerationRequest:
        form = self.output_config.format or self.output_format
        param = "output_config.format" if self.output_config.format else "output_format"
        return self._ask(
            prompts=[self.to_chat()],
            param="messages",
            # The field is required, so clients fill it for models with far longer contexts.
            soft_max_tokens=self.max_tokens,
            stop_strings=self.stop_sequences,
            structured_output=StructuredOutput("json", form.schema_, param) if form else None,
        )


def _joined(text: str | list[TextPart]) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)
