"""The bodies of OpenAI's chat and completions, with the extra fields that vLLM's clients send."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, Tag, field_validator

from baton.frontend.api import fields
from baton.frontend.api.fields import (
    ANY_OBJECT,
    AsList,
    AsObject,
    AsText,
    Body,
    ClosedFields,
    Fields,
    Format,
    Items,
    Stops,
    ToolName,
    by,
    shape_of,
)
from baton.frontend.text.request import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_SEQUENCES,
    MAX_TOOLS,
    Chat,
    GenerationRequest,
    Json,
    Message,
    Prompt,
    StructuredOutput,
    Tool,
)
from baton.runtime.errors import RequestError

_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat has no such limit.

Schema = Annotated[AsObject[Json] | AsText[str], by(wanted="a JSON Schema")]
Choices = Annotated[Items[str], Field(min_length=1)]
TokenIds = Annotated[Items[int], Field(max_length=1024)]
Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(fail_fast=True, max_length=65_536),
]


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    schema_: Json = Field(alias="schema")


class ResponseFormat(Format):
    WITHIN: ClassVar = "response_format."

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def to_schema(self) -> Json | None:
        nested = self.json_schema
        if nested and self.schema_ is not None:
            raise RequestError("response_format has two schemas; give one", "response_format")
        return self._checked(nested.schema_ if nested else self.schema_, "json_schema")


class StructuredOutputs(ClosedFields):
    WITHIN: ClassVar = "structured_outputs."
    UNSUPPORTED: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
        "disable_fallback": (False, True),
    }

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = Field(None, description="Lark or GBNF.")


_UNCONSTRAINED = StructuredOutputs()
# The ways to ask for a schema: ours and vLLM's, the other dialects', and llama.cpp's.
SCHEMA_FIELDS = {
    *("response_format", "structured_outputs", "guided_json"),
    *("text", "output_config", "output_format", "json_schema"),
}


class GenerationBody(Body):
    UNSUPPORTED: ClassVar = {
        "best_of": (1,),
        "prompt_logprobs": (),
        "suffix": ("",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "chat_template": (),
        "documents": ([],),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "include_stop_str_in_output": (False,),
    }
    INSTEAD: ClassVar = {
        **dict.fromkeys(
            ["text", "output_config", "output_format", "json_schema"], "response_format"
        ),
        "grammar": "structured_outputs.grammar",
        "stop_sequences": "stop",
        "max_output_tokens": "max_tokens",
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1, description="Wins over `max_tokens`.")
    min_tokens: int = Field(0, ge=0, lt=2**31)
    stop: Annotated[
        Annotated[Stops, Tag("<list>")] | AsText[Annotated[str, Field(max_length=1024)]], by()
    ] = []
    stop_token_ids: TokenIds = []
    logit_bias: Biases = {}
    skip_special_tokens: bool = True
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def _ask(self, **more: Any) -> GenerationRequest:
        return super()._ask(
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            min_tokens=self.min_tokens,
            stop_strings=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            skip_special_tokens=self.skip_special_tokens,
            structured_output=self._shape(),
            **more,
        )

    def _shape(self) -> StructuredOutput | None:
        own, form = self.structured_outputs or _UNCONSTRAINED, self.response_format
        if self.structured_outputs and own == _UNCONSTRAINED:
            problem = "structured_outputs needs one of json, json_object, regex, choice and grammar"
            raise RequestError(problem, "structured_outputs")
        given: tuple[tuple[Any, Any, str], ...] = (
            ("json", form.to_schema() if form else None, "response_format"),
            ("json", own.json_, "structured_outputs.json"),
            ("json", ANY_OBJECT if own.json_object else None, "structured_outputs.json_object"),
            ("regex", own.regex, "structured_outputs.regex"),
            ("choice", own.choice, "structured_outputs.choice"),
            ("grammar", own.grammar, "structured_outputs.grammar"),
            ("json", self.guided_json, "guided_json"),
            ("regex", self.guided_regex, "guided_regex"),
            ("choice", self.guided_choice, "guided_choice"),
            ("grammar", self.guided_grammar, "guided_grammar"),
        )
        shapes = [StructuredOutput(*each) for each in given if each[1] is not None]
        if len(shapes) > 1:
            first, second = shapes[0].param, shapes[1].param
            raise RequestError(f"{first} and {second} exclude each other; give one", second)
        return shapes[0] if shapes else None


# What the other dialects refuse, lest a field that works in a chat be ignored there.
CHAT_ONLY = GenerationBody.UNSUPPORTED | {
    **dict.fromkeys(["guided_regex", "guided_choice", "guided_grammar", "grammar"], ()),
    "response_format": ({"type": "text"},),
    "n": (1,),
    "min_tokens": (0,),
    "stop": ([],),
    "stop_token_ids": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "echo": (False,),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}


class TextPart(Fields):
    type: Literal["text"]
    text: str


class PastFunction(Fields):
    name: str
    arguments: Annotated[AsText[str] | AsObject[Json], by(wanted="JSON text")] = ""


class PastCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: PastFunction


class ChatMessage(Fields):
    UNSUPPORTED: ClassVar = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[AsList[TextPart] | AsText[str], by()] = ""
    name: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def for_template(self) -> Message:
        content, calls = self.content, self.tool_calls or ()
        optional = {
            "name": self.name,
            "tool_calls": [
                fields.past_call(c.id, c.function.name, c.function.arguments) for c in calls
            ],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            **{key: value for key, value in optional.items() if value},
        }


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Fields):
    name: str


class NamedChoice(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatFields(Fields):
    """All that decides a chat's prompt."""

    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        AsText[Literal["none", "auto", "required"]] | AsObject[NamedChoice],
        fields.by_tool_choice('{"type": "function", "function": {"name": NAME}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, description="For the template. `none`: no thinking.")
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _count_first(cls, messages: Any) -> Any:
        return fields.count_first(messages, "messages")

    def to_chat(self) -> Chat:
        choice, tools = self.tool_choice, [tool.function.to_tool() for tool in self.tools]
        mode, only = (
            (choice, None) if isinstance(choice, str) else ("required", choice.function.name)
        )
        implied = fields.effort_variables(self.reasoning_effort)
        return Chat(
            [message.for_template() for message in self.messages],
            fields.toolbox(tools, mode, only, self.parallel_tool_calls),
            fields.template_variables(self.chat_template_kwargs, **implied),
            self.add_generation_prompt,
            self.continue_final_message,
        )


class ChatBody(GenerationBody, ChatFields):
    UNSUPPORTED: ClassVar = GenerationBody.UNSUPPORTED | {"echo": (False,)}
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}]
        }
    )

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_generation_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        num_logprobs = self.top_logprobs if self.logprobs else None
        return self._ask(prompts=[self.to_chat()], param="messages", num_logprobs=num_logprobs)


def _prompt_shape(value: Any) -> str | None:
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    return f"<batch of {type(value[0]).__name__}>" if is_batch else shape_of(value)


class CompletionBody(GenerationBody):
    UNSUPPORTED: ClassVar = GenerationBody.UNSUPPORTED | {"tools": ([],), "top_logprobs": (0,)}
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 16}]}
    )

    prompt: Annotated[
        AsText[str]
        | AsList[int]
        | Annotated[Items[str], Field(max_length=MAX_SEQUENCES), Tag("<batch of str>")]
        | Annotated[Items[Items[int]], Field(max_length=MAX_SEQUENCES), Tag("<batch of list>")],
        by(_prompt_shape),
        Field(description="Text or token ids, or a list of either."),
    ]
    max_tokens: int | None = Field(None, ge=0, description="0 only scores or echoes the prompt.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _allow_false(cls, logprobs: Any) -> Any:
        """Clients that share their code with chats send it."""
        return None if logprobs is False else logprobs

    def to_generation_request(self) -> GenerationRequest:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts: list[Prompt] = given if is_batch else [given]
        if len(prompts) * self.n > MAX_SEQUENCES:
            problem = f"{len(prompts)} prompts times n is over the limit of {MAX_SEQUENCES} choices"
            raise RequestError(problem, "n")
        return self._ask(
            prompts=prompts,
            param="prompt",
            soft_max_tokens=_DEFAULT_COMPLETION_TOKENS,
            num_logprobs=self.logprobs,
            echo=self.echo,
            scores_prompt=self.echo and self.logprobs is not None,
        )
