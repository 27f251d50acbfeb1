"""The bodies of OpenAI's requests, with the extra fields that vLLM's clients send."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from baton.runtime.errors import RequestError
from baton.runtime.requests import Sampling

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or a million bad items, a million errors.
Stop = Annotated[str, Field(max_length=1024)]


class _Unsupported(RequestError, ValueError):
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
                raise _Unsupported(f"{name} is not supported; leave it out", name)
        return {name: value for name, value in fields.items() if value is not None}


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
    stop: Annotated[Items[Stop], Field(max_length=64)] | Stop = []
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024, description="Only equal salts share a cache.")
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
    content: Items[TextPart] | str = ""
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


class CompletionBody(GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 16}]}
    )

    prompt: str | Items[int] | Items[str] | Items[Items[int]] = Field(
        description="Text or token ids, bare or as a list of one."
    )

    def single_prompt(self) -> str | list[int]:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) > 1:
            raise RequestError("a batch of prompts is not supported; send one at a time", "prompt")
        prompt: str | list[int] = prompts[0]
        return prompt
