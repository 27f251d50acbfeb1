"""`/v1/chat/completions`, `/v1/completions` and `/v1/models`."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from baton.frontend import attributes
from baton.frontend.catalog import Catalog, ServedModel
from baton.frontend.dispatch import Dispatcher
from baton.frontend.history import Record
from baton.frontend.http.intake import JsonRoute
from baton.frontend.http.openai_prompts import to_request
from baton.frontend.http.openai_replies import ChatReply, CompletionReply, Reply
from baton.frontend.http.openai_requests import ChatBody, CompletionBody
from baton.frontend.text.lanes import Lanes
from baton.frontend.text.reply import ReplyText
from baton.runtime import tracing


class ModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "baton"
    max_model_len: int | None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]


def openai_routes(catalog: Catalog, dispatcher: Dispatcher, lanes: Lanes) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["OpenAI"], route_class=JsonRoute)

    async def reply(kind: type[Reply], body: ChatBody | CompletionBody, http: Request) -> Reply:
        record = Record(http.scope["request_id"])
        with dispatcher.monitor.receiving(record):
            model = catalog.find(body.model)
            record.model = model.names[0]
            _describe_in_trace(body, record)
            with tracing.span("tokenize"):
                request = await to_request(model, body, record.id, lanes)
        detokenizer = model.codec.detokenizer(continues_prompt=kind is CompletionReply)
        pieces = dispatcher.run(model, request, ReplyText(detokenizer, body.stops), record)
        return kind(body, pieces, record)

    @routes.post("/chat/completions")
    async def create_chat_completion(body: ChatBody, http: Request) -> Response:
        """Answer a conversation. With `stream`, the reply is server-sent events."""
        return await reply(ChatReply, body, http)

    @routes.post("/completions")
    async def create_completion(body: CompletionBody, http: Request) -> Response:
        """Continue a text. With `stream`, the reply is server-sent events."""
        return await reply(CompletionReply, body, http)

    @routes.get("/models")
    async def list_models() -> ModelList:
        ready_first = sorted(catalog.current(), key=lambda model: not model.is_ready)
        return ModelList(data=[_entry(model) for model in ready_first])

    @routes.get("/models/{name:path}")
    async def retrieve_model(name: str) -> ModelEntry:
        return _entry(catalog.find(name))

    return routes


def _describe_in_trace(body: ChatBody | CompletionBody, record: Record) -> None:
    tracer, _, span = tracing.current()
    operation = "chat" if isinstance(body, ChatBody) else "text_completion"
    span.update_name(f"{operation} {record.model}")
    span.set_attribute("gen_ai.operation.name", operation)
    if tracer.captures_text and span.is_recording():
        if isinstance(body, ChatBody):
            messages = [message.for_template() for message in body.messages]
        else:
            messages = [{"role": "user", "content": str(body.prompt)}]
        tracing.annotate(span, attributes.of_input(messages))


def _entry(model: ServedModel) -> ModelEntry:
    limit = model.limits().max_model_len if model.is_ready else None
    return ModelEntry(id=model.names[0], created=model.created, max_model_len=limit)
