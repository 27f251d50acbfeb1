"""The bodies of OpenAI's requests, with the extra fields that vLLM's clients send."""

import secrets
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from baton.runtime.errors import RequestError
from baton.runtime.requests import Sampling

MAX_MESSAGES = 20_000

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or a million bad items, a million errors.
Stop = Annotated[str, Field(max_length=1024)]


def _shape(value: Any) -> str | None:
    """Picks a union's branch, so that an error speaks of what was sent. No tag is a field name."""
    return "<text>" if isinstance(value, str) else "<list>" if isinstance(value, list) else None


def _prompt_shape(value: Any) -> str | None:
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    return f"<batch of {type(value[0]).__name__}>" if is_batch else _shape(value)


def _by(shape: Callable[[Any], str | None]) -> Discriminator:
    problem = "Input should be text or a list"
    return Discriminator(shape, custom_error_type="shape", custom_error_message=problem)


AsText = Annotated[Item, Tag("<text>")]
AsList = Annotated[Items[Item], Tag("<list>")]


class _Refusal(RequestError, ValueError):
    """Pydantic passes on a `ValueError` that a validator raises."""


class _Fields(BaseModel):
    """Null is the same as absent. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Fields that would change the reply but are not built, with the values that change nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, harmless in cls.UNSUPPORTED.items():
            value = fields.get(name)
            if value is not None and not any(
                type(value) is type(v) and value == v for v in harmless
            ):
                raise _Refusal(f"{name} is not supported; leave it out", name)
        return {name: fields[name] for name in cls.model_fields if fields.get(name) is not None}


class StreamOptions(_Fields):
    include_usage: bool = False


class GenerationBody(_Fields):
    UNSUPPORTED: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "logit_bias": ({},),
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "chat_template": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "chat_template_kwargs": ({},),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    model: str | None = Field(None, max_length=4096, description="Optional with one model.")
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1, description="Wins over `max_tokens`.")
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 keep every token.")
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[Annotated[AsList[Stop], Field(max_length=64)] | AsText[Stop], _by(_shape)] = []
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024, description="Only equal salts share a cache.")
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Lower goes first, as in vLLM.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def draw_sampling(self) -> Sampling:
        """Without a seed from the client, one is drawn here, so that no worker has to."""
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
        )


class TextPart(_Fields):
    type: Literal["text"]
    text: str


class ChatMessage(_Fields):
    UNSUPPORTED: ClassVar = {"tool_calls": ([],), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[AsList[TextPart] | AsText[str], _by(_shape)] = ""
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            **({"name": self.name} if self.name else {}),
        }


class ChatBody(GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}]
        }
    )

    messages: Items[ChatMessage] = Field(min_length=1)

    @field_validator("messages", mode="before")
    @classmethod
    def _count_first(cls, messages: Any) -> Any:
        """Each message and part is validated on the event loop, so there must not be millions."""
        if isinstance(messages, list):
            contents = (m.get("content") for m in messages[:MAX_MESSAGES] if isinstance(m, dict))
            count = len(messages) + sum(len(c) for c in contents if isinstance(c, list))
            if count > MAX_MESSAGES:
                problem = f"there are {count} messages and parts; the limit is {MAX_MESSAGES}"
                raise _Refusal(problem, "messages")
        return messages


class CompletionBody(GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 16}]}
    )

    prompt: Annotated[
        AsText[str]
        | AsList[int]
        | Annotated[Items[str], Tag("<batch of str>")]
        | Annotated[Items[Items[int]], Tag("<batch of list>")],
        _by(_prompt_shape),
        Field(description="Text or token ids, bare or as a list of one."),
    ]

    def single_prompt(self) -> str | list[int]:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) > 1:
            raise RequestError("a batch of prompts is not supported; send one at a time", "prompt")
        prompt: str | list[int] = prompts[0]
        return prompt
