"""The routes that generate, one for each dialect."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from baton.frontend.api import reply_schemas
from baton.frontend.api.anthropic.body import MessagesBody
from baton.frontend.api.anthropic.reply import MessagesReply
from baton.frontend.api.fields import Body
from baton.frontend.api.openai.body import ChatBody, CompletionBody
from baton.frontend.api.openai.reply import ChatReply, CompletionReply
from baton.frontend.api.reply import Reply
from baton.frontend.api.responses.body import ResponsesBody
from baton.frontend.api.responses.reply import ResponsesReply
from baton.frontend.dispatch.dispatcher import Dispatcher
from baton.frontend.dispatch.generation import Generation, render_choices
from baton.frontend.http.request_context import JsonRoute
from baton.frontend.telemetry import attributes
from baton.frontend.telemetry.history import Record
from baton.frontend.text.request import Chat, GenerationRequest
from baton.frontend.text.tokenizer_pool import TokenizerPool
from baton.runtime.telemetry import tracing


def generation_routes(dispatcher: Dispatcher, lanes: TokenizerPool) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    async def reply(kind: type[Reply], body: Body, http: Request) -> Reply:
        record = Record(http.scope["request_id"])
        with dispatcher.monitor.receiving(record):
            ask = body.to_generation_request()
            try:
                rendering = await render_choices(dispatcher.catalog, lanes, body.model, ask, record)
            finally:
                if record.model:
                    _describe_in_trace(ask, record)
        return kind(Generation(dispatcher, rendering, record), body)

    @routes.post("/chat/completions", **_described("OpenAI", reply_schemas.ChatCompletion))
    async def create_chat_completion(body: ChatBody, http: Request) -> Response:
        """Answer a conversation."""
        return await reply(ChatReply, body, http)

    @routes.post("/completions", **_described("OpenAI", reply_schemas.Completion))
    async def create_completion(body: CompletionBody, http: Request) -> Response:
        """Continue or score texts."""
        return await reply(CompletionReply, body, http)

    @routes.post("/responses", **_described("OpenAI", reply_schemas.Response))
    async def create_response(body: ResponsesBody, http: Request) -> Response:
        """Answer a conversation. Nothing is stored."""
        return await reply(ResponsesReply, body, http)

    @routes.post("/messages", **_described("Anthropic", reply_schemas.Message))
    async def create_message(body: MessagesBody, http: Request) -> Response:
        """Answer a conversation. Errors have Anthropic's shape."""
        return await reply(MessagesReply, body, http)

    return routes


def _described(tag: str, schema: type[BaseModel]) -> dict[str, Any]:
    text = "The reply. With `stream`, it comes as server-sent events."
    success = {"model": schema, "description": text, "content": {"text/event-stream": {}}}
    return {"tags": [tag], "responses": {200: success}}


def _describe_in_trace(ask: GenerationRequest, record: Record) -> None:
    tracer, _, span = tracing.current()
    prompt = ask.prompts[0]
    operation = "chat" if isinstance(prompt, Chat) else "text_completion"
    span.update_name(f"{operation} {record.model}")
    span.set_attribute("gen_ai.operation.name", operation)
    if tracer.captures_text and span.is_recording():
        messages = (
            prompt.messages
            if isinstance(prompt, Chat)
            else [{"role": "user", "content": str(prompt)}]
        )
        tracing.annotate(span, attributes.of_input(messages))
