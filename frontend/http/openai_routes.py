"""`/v1/chat/completions`, `/v1/completions` and `/v1/models`."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import BaseModel

from baton.frontend.catalog import Catalog, ServedModel
from baton.frontend.dispatch import Dispatcher
from baton.frontend.history import Record
from baton.frontend.http.intake import JsonRoute
from baton.frontend.http.openai_replies import ChatReply, CompletionReply
from baton.frontend.http.openai_requests import ChatBody, CompletionBody, GenerationBody
from baton.frontend.text.reply import Piece, ReplyText
from baton.runtime.requests import Request, check_fits

_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat has no such limit.


class ModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "baton"
    max_model_len: int | None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]


def openai_routes(catalog: Catalog, dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["OpenAI"], route_class=JsonRoute)

    def generate(
        model: ServedModel, body: GenerationBody, prompt: list[int], record: Record
    ) -> AsyncGenerator[Piece]:
        is_chat = isinstance(body, ChatBody)
        limits, max_tokens = model.limits(), body.max_completion_tokens or body.max_tokens
        check_fits(limits, prompt, max_tokens or 1, "messages" if is_chat else "prompt")
        room = limits.max_model_len - len(prompt)
        request = Request(
            id=record.id,
            prompt=prompt,
            sampling=body.draw_sampling(),
            max_tokens=max_tokens or (room if is_chat else min(room, _DEFAULT_COMPLETION_TOKENS)),
            stop_token_ids=frozenset() if body.ignore_eos else model.codec.eos_token_ids,
            cache_salt=body.cache_salt,
        )
        reply = ReplyText(model.codec.detokenizer(continues_prompt=not is_chat), body.stops)
        return dispatcher.run(model, request, reply, record)

    @routes.post("/chat/completions")
    async def create_chat_completion(body: ChatBody, http: HttpRequest) -> Response:
        """Answer a conversation. With `stream`, the reply is server-sent events."""
        model = catalog.find(body.model)
        record = Record(http.scope["request_id"], model.names[0])
        messages = [message.for_template() for message in body.messages]
        limit = model.limits().max_model_len
        prompt = await asyncio.to_thread(model.codec.encode_chat, messages, limit)
        return ChatReply(body, generate(model, body, prompt, record), record)

    @routes.post("/completions")
    async def create_completion(body: CompletionBody, http: HttpRequest) -> Response:
        """Continue a text. With `stream`, the reply is server-sent events."""
        model = catalog.find(body.model)
        record = Record(http.scope["request_id"], model.names[0])
        if isinstance(prompt := body.single_prompt(), str):
            limit = model.limits().max_model_len
            prompt = await asyncio.to_thread(model.codec.encode_text, prompt, limit)
        return CompletionReply(body, generate(model, body, prompt, record), record)

    @routes.get("/models")
    async def list_models() -> ModelList:
        ready_first = sorted(catalog.models, key=lambda model: not model.is_ready)
        return ModelList(data=[_entry(model) for model in ready_first])

    @routes.get("/models/{name:path}")
    async def retrieve_model(name: str) -> ModelEntry:
        return _entry(catalog.find(name))

    return routes


def _entry(model: ServedModel) -> ModelEntry:
    limit = model.limits().max_model_len if model.is_ready else None
    return ModelEntry(id=model.names[0], created=model.created, max_model_len=limit)
