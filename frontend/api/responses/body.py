"""The body of OpenAI's Responses API. Nothing is stored, so each request brings its history."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, Tag, field_validator

from baton.frontend.api import fields
from baton.frontend.api.fields import (
    AsList,
    AsObject,
    AsText,
    Body,
    Fields,
    Format,
    Items,
    by,
    by_type,
)
from baton.frontend.api.openai.body import CHAT_ONLY, SCHEMA_FIELDS, Function
from baton.frontend.text.request import (
    MAX_LOGPROBS,
    MAX_TOOLS,
    Chat,
    GenerationRequest,
    Json,
    StructuredOutput,
)
from baton.runtime.errors import RequestError


class InputText(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Text = Annotated[AsList[InputText] | AsText[str], by()]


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
    by_type("message", "function_call", "function_call_output", "reasoning", default="message"),
]


class FlatTool(Function):
    type: Literal["function"]


class FlatChoice(Fields):
    type: Literal["function"]
    name: str


class TextFormat(Format):
    WITHIN: ClassVar = "text.format."


class TextConfig(Fields):
    WITHIN: ClassVar = "text."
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

    input: Annotated[Annotated[AsList[InputItem], Field(min_length=1)] | AsText[str], by()]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[FlatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        AsText[Literal["none", "auto", "required"]] | AsObject[FlatChoice],
        fields.by_tool_choice('{"type": "function", "name": NAME}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[str] = Field([], max_length=64)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, str] = Field({}, max_length=16)
    chat_template_kwargs: Json = {}
    previous_response_id: None = Field(None, description="Refused: nothing is stored.")
    conversation: None = Field(None, description="Refused, likewise.")

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_state(cls, _: Any, about: Any) -> None:
        problem = f"{about.field_name} is not supported, since nothing is stored here"
        raise RequestError(f"{problem}; send the whole conversation as input", about.field_name)

    @field_validator("input", mode="before")
    @classmethod
    def _count_first(cls, items: Any) -> Any:
        return fields.count_first(items, "input")

    def to_generation_request(self) -> GenerationRequest:
        choice, schema = self.tool_choice, self.text.format.to_schema()
        mode, only = (choice, None) if isinstance(choice, str) else ("required", choice.name)
        tools = [tool.to_tool() for tool in self.tools]
        implied = fields.effort_variables(self.reasoning.effort)
        chat = Chat(
            self._messages(),
            fields.toolbox(tools, mode, only, self.parallel_tool_calls),
            fields.template_variables(self.chat_template_kwargs, **implied),
        )
        scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self._ask(
            prompts=[chat],
            param="input",
            max_tokens=self.max_output_tokens,
            structured_output=None
            if schema is None
            else StructuredOutput("json", schema, "text.format"),
            num_logprobs=self.top_logprobs if scores else None,
        )

    def _messages(self) -> list[Json]:
        """Reasoning, text and calls that follow each other are one turn of the assistant's."""
        messages: list[Json] = []

        def assistant() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        given = self.input
        for item in [InputMessage(role="user", content=given)] if isinstance(given, str) else given:
            match item:
                case InputMessage(role="assistant"):
                    turn = assistant()
                    turn["content"] = "\n".join(
                        filter(None, [turn["content"], _joined(item.content)])
                    )
                case InputMessage():
                    role = "system" if item.role == "developer" else item.role
                    messages.append({"role": role, "content": _joined(item.content)})
                case FunctionCall():
                    call = fields.past_call(item.call_id, item.name, item.arguments)
                    assistant().setdefault("tool_calls", []).append(call)
                case FunctionCallOutput():
                    result = {"content": _joined(item.output), "tool_call_id": item.call_id}
                    messages.append({"role": "tool", **result})
                case ReasoningItem():
                    thoughts = assistant().get("reasoning_content"), _joined(item.content)
                    assistant()["reasoning_content"] = "\n".join(filter(None, thoughts))
        return messages


def _joined(text: str | list[InputText]) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)
