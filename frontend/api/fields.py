"""What the bodies of all dialects are made of."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from baton.frontend.text.request import (
    MAX_MESSAGES,
    GenerationRequest,
    Json,
    Message,
    Tool,
    ToolOptions,
)
from baton.runtime.errors import RequestError

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or a million bad items, a million errors.
Stops = Annotated[Items[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]

ANY_OBJECT = {"type": "object"}

_SHAPES: dict[type, str] = {str: "<text>", list: "<list>", dict: "<object>"}
_OURS = frozenset({"messages", "tools", "add_generation_prompt"})


def shape_of(value: Any) -> str | None:
    """Picks a union's branch, so that an error speaks of what was sent. No tag is a field name."""
    return _SHAPES.get(type(value))


def by(
    pick: Callable[[Any], str | None] = shape_of, wanted: str = "text or a list"
) -> Discriminator:
    return Discriminator(
        pick, custom_error_type="shape", custom_error_message=f"Input should be {wanted}"
    )


def by_type(*kinds: str, default: str | None = None) -> Discriminator:
    def pick(value: Any) -> str | None:
        return f"<{value.get('type') or default}>" if isinstance(value, dict) else None

    return by(pick, f"an object whose type is {' or '.join(kinds)}; no other is supported")


def by_tool_choice(named: str) -> Discriminator:
    """`named` is the dialect's way to name a function."""

    def pick(value: Any) -> str | None:
        is_known = isinstance(value, dict) or value in ("none", "auto", "required")
        return shape_of(value) if is_known else None

    return by(pick, f"none, auto, required or {named}")


AsText = Annotated[Item, Tag("<text>")]
AsList = Annotated[Items[Item], Tag("<list>")]
AsObject = Annotated[Item, Tag("<object>")]


class Fields(BaseModel):
    """Null is the same as absent. Unknown fields are ignored."""

    # Frozen, so that a default which is itself a model need not be copied for each request.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    # Fields that would change the reply but are not built, with the values that change nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    INSTEAD: ClassVar[dict[str, str]] = {}  # Fields that go by another name here.
    WITHIN: ClassVar[str] = ""  # What comes before its fields' names in an error.

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name in (cls.UNSUPPORTED.keys() & fields.keys()) | (cls.INSTEAD.keys() & fields.keys()):
            value, harmless = fields[name], cls.UNSUPPORTED.get(name, ())
            if value is not None and not any(
                type(value) is type(v) and value == v for v in harmless
            ):
                param, other = cls.WITHIN + name, cls.INSTEAD.get(name)
                advice = f" here; use {other}" if other else "; leave it out"
                raise RequestError(f"{param} is not supported{advice}", param)
        return {name: value for name, value in fields.items() if value is not None}


class ClosedFields(Fields):
    """Unknown fields are refused, since one may be a constraint that would go unenforced."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, fields: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if value is not None and name not in known and name not in cls.UNSUPPORTED:
                param = cls.WITHIN + str(name)[:100]
                raise RequestError(f"{param} is unknown; the keys are {', '.join(known)}", param)
        return fields


class Format(ClosedFields):
    """The form of an answer, with its schema beside its type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    strict: bool | None = Field(None, description="A schema is enforced either way.")
    schema_: Json | None = Field(None, alias="schema")

    def to_schema(self) -> Json | None:
        """None for free text."""
        return self._checked(self.schema_, "schema")

    def _checked(self, schema: Json | None, place: str) -> Json | None:
        param = self.WITHIN.rstrip(".")
        if self.type == "json_schema" and schema is None:
            raise RequestError(f"{param} needs its {place}", param)
        if self.type == "text" and schema is not None:
            raise RequestError(f"{param} has a schema, so its type must be json_schema", param)
        return ANY_OBJECT if self.type == "json_object" and schema is None else schema


class Body(Fields):
    """The fields that every dialect has, with those that vLLM adds."""

    model: str | None = Field(None, max_length=4096, description="Optional with one model.")
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2, description="Unset: the model's, or 1.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024, description="Only equal salts share a cache.")
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Lower goes first, as in vLLM.")

    def to_generation_request(self) -> GenerationRequest:
        """Raises `RequestError` for fields that do not go together."""
        raise NotImplementedError

    def _ask(self, **fields: Any) -> GenerationRequest:
        sampling = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
        }
        return GenerationRequest(
            sampling=sampling,
            seed=self.seed,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
            **fields,
        )


def count_first(messages: Any, param: str) -> Any:
    """Each message and part is validated on the event loop, so there must not be millions."""
    count, level = 0, [messages]
    while level and count <= MAX_MESSAGES:
        lists = [each for each in level if isinstance(each, list)]
        count += sum(map(len, lists))
        objects = (each for items in lists for each in items if isinstance(each, dict))
        keys = "content", "tool_calls", "output", "summary"
        level = [] if count > MAX_MESSAGES else [each.get(k) for each in objects for k in keys]
    if count > MAX_MESSAGES:
        raise RequestError(f"there are over {MAX_MESSAGES} messages and parts, the limit", param)
    return messages


def template_variables(given: Mapping[str, Any], **implied: Any) -> Json:
    """`implied` come from other fields, and are left out if None."""
    if clashes := _OURS & given.keys():
        problem = f"{min(clashes)} is a field of its own, and not for chat_template_kwargs"
        raise RequestError(problem, "chat_template_kwargs")
    return {name: value for name, value in implied.items() if value is not None} | dict(given)


def effort_variables(effort: str | None) -> Json:
    return {"reasoning_effort": effort, "enable_thinking": effort and effort != "none"}


def toolbox(
    tools: Sequence[Tool], choice: str, only: str | None, is_parallel: bool
) -> ToolOptions | None:
    """`choice` is "none", "auto" or "required". With none, the model is shown no tools."""
    if choice == "required" and not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("two tools have the same name", "tools")
    has_use = tools and choice != "none"
    return ToolOptions(tools, choice == "required", only, is_parallel) if has_use else None


def past_call(id_: str, name: str, arguments: str | Json) -> Message:
    """Templates want the arguments as an object. What is no JSON is shown as it was written."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False)
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
