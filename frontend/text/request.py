"""What a client asks for, whichever dialect it spoke."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
# In transformers' form: `role` and `content`, and perhaps `tool_calls` or `tool_call_id`.
Message = Mapping[str, Any]

MAX_MESSAGES, MAX_TOOLS, MAX_CHOICES, MAX_SEQUENCES, MAX_LOGPROBS = 20_000, 512, 128, 512, 20


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None
    is_strict: bool = False  # Whether its calls are constrained even when they are not forced.

    def for_template(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ToolOptions:
    tools: Sequence[Tool]
    must_call: bool = False
    forced_name: str | None = None  # The one that must be called, once.
    is_parallel: bool = True

    @property
    def allows_several(self) -> bool:
        return self.is_parallel and self.forced_name is None

    @property
    def needs_grammar(self) -> bool:
        return self.must_call or any(tool.is_strict for tool in self.tools)


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tool_options: ToolOptions | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True, slots=True)
class StructuredOutput:
    """What the answer must look like."""

    kind: Literal["json", "regex", "choice", "grammar"]
    content: Any  # A JSON Schema, a pattern, a list of texts, or Lark or GBNF.
    param: str  # The field to blame.


Prompt = Chat | str | Sequence[int]


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompts: Sequence[Prompt]
    param: str  # The field that they came in.
    n: int = 1
    max_tokens: int | None = None  # A limit that must fit the context.
    soft_max_tokens: int | None = None  # Without that, one that the context may cut short.
    min_tokens: int = 0
    # Fields of `Sampling`. For those that are None or absent, the model has defaults.
    sampling: Mapping[str, float | None] = field(default_factory=dict)
    seed: int | None = None
    stop_strings: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    structured_output: StructuredOutput | None = None
    num_logprobs: int | None = None
    scores_prompt: bool = False
    echo: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""
    priority: int = 0
