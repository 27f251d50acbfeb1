"""The request body of OpenAI's Responses API. Nothing is stored, so it holds the whole history."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, Tag, field_validator

from baton.frontend.api import chat, fields
from baton.frontend.api.body import Body
from baton.frontend.api.fields import AsList, AsObject, AsText, Fields, Items, tagged_by
from baton.frontend.api.openai.body import CHAT_ONLY, SCHEMA_FIELDS, Function
from baton.frontend.text.request import Chat, GenerationRequest, Json, StructuredOutput
from baton.runtime.errors import RequestError


class InputText(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Text = Annotated[AsList[InputText] | AsText[str], tagged_by()]


class InputMessage(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""


class FunctionCall(Fields):
    call_id: str
    name: str
    arguments: str = ""


class FunctionCallOutput(Fields):
    call_id: str
    output: Text = ""


class ReasoningItem(Fields):
    content: Items[InputText] = []


InputItem = Annotated[
    Annotated[InputMessage, Tag("<message>")]
    | Annotated[FunctionCall, Tag("<function_call>")]
    | Annotated[FunctionCallOutput, Tag("<function_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")],
    fields.tagged_by_type(
        "message", "function_call", "function_call_output", "reasoning", default="message"
    ),
]


class FlatTool(Function):
    type: Literal["function"]


class FlatChoice(Fields):
    type: Literal["function"]
    name: str


class TextFormat(fields.OutputFormatFields):
    PATH: ClassVar = "text.format."


class TextConfig(Fields):
    PATH: ClassVar = "text."
    INSTEAD: ClassVar = dict.fromkeys(["type", "schema", "json_schema"], "text.format")

    format: TextFormat = TextFormat()


class ReasoningConfig(Fields):
    effort: str | None = None


class ResponsesBody(Body):
    UNSUPPORTED: ClassVar = CHAT_ONLY | {
        "background": (False,),
        "prompt": (),
        "stop_sequences": ([],),
        "truncation": ("disabled",),
    }
    INSTEAD: ClassVar = {
        **dict.fromkeys(SCHEMA_FIELDS - {"text"}, "text.format"),
        **dict.fromkeys(["max_tokens", "max_completion_tokens"], "max_output_tokens"),
        "logprobs": "top_logprobs",
        "reasoning_effort": "reasoning.effort",
    }
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 64}]}
    )

    input: Annotated[Annotated[AsList[InputItem], Field(min_length=1)] | AsText[str], tagged_by()]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[FlatTool] = Field([], max_length=fields.MAX_TOOLS)
    tool_choice: Annotated[
        AsText[Literal["none", "auto", "required"]] | AsObject[FlatChoice],
        fields.tagged_by_tool_choice('{"type": "function", "name": NAME}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[str] = Field([], max_length=64)
    top_logprobs: int = Field(0, ge=0, le=fields.MAX_LOGPROBS)
    metadata: dict[str, str] = Field({}, max_length=16)
    chat_template_kwargs: chat.TemplateKwargs = {}
    previous_response_id: None = Field(None, description="Refused: nothing is stored.")
    conversation: None = Field(None, description="Refused: nothing is stored.")

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_state(cls, _: Any, info: Any) -> None:
        problem = f"{info.field_name} is not supported, since nothing is stored here"
        raise RequestError(f"{problem}; send the whole conversation as input", info.field_name)

    _limit = field_validator("input", mode="before")(chat.limit_messages)

    def to_generation_request(self) -> GenerationRequest:
        choice, schema = self.tool_choice, self.text.format.to_schema()
        mode, forced_name = (choice, None) if isinstance(choice, str) else ("required", choice.name)
        tools = [tool.to_tool() for tool in self.tools]
        implied = chat.reasoning_effort_kwargs(self.reasoning.effort)
        prompt = Chat(
            self._messages(),
            chat.tool_options(tools, mode, forced_name, self.parallel_tool_calls),
            chat.template_kwargs(self.chat_template_kwargs, **implied),
        )
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        constraint = None if schema is None else StructuredOutput("json", schema, "text.format")
        return self._build_request(
            prompts=[prompt],
            param="input",
            max_tokens=self.max_output_tokens,
            structured_output=constraint,
            num_logprobs=self.top_logprobs if has_logprobs else None,
        )

    def _messages(self) -> list[Json]:
        """Consecutive reasoning, text and function call items become one assistant message."""
        messages: list[Json] = []

        def assistant() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        def add_text(key: str, text: Text) -> None:
            assistant()[key] = "\n".join(filter(None, [assistant().get(key), chat.join_text(text)]))

        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        given = self.input
        for item in [InputMessage(role="user", content=given)] if isinstance(given, str) else given:
            match item:
                case InputMessage(role="assistant"):
                    add_text("content", item.content)
                case InputMessage():
                    role = "system" if item.role == "developer" else item.role
                    messages.append({"role": role, "content": chat.join_text(item.content)})
                case FunctionCall():
                    call = chat.past_tool_call(item.call_id, item.name, item.arguments)
                    assistant().setdefault("tool_calls", []).append(call)
                case FunctionCallOutput():
                    messages.append(chat.tool_result(item.call_id, item.output))
                case ReasoningItem():
                    add_text("reasoning_content", item.content)
        return messages
