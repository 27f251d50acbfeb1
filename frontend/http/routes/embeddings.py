"""`/v1/embeddings` and `/v1/rerank`."""

from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from baton.frontend.api.embeddings import (
    EmbeddingBody,
    EmbeddingList,
    EncoderBody,
    Ranking,
    RerankBody,
)
from baton.frontend.cluster.versions import Version
from baton.frontend.dispatch.embeddings import EmbeddingDispatcher
from baton.frontend.dispatch.prepare import find_target, render_for
from baton.frontend.http.request_context import JsonRoute
from baton.frontend.telemetry.history import Record
from baton.frontend.text.encoder_inputs import EncoderInputBuilder
from baton.frontend.text.tokenizer_pool import TokenizerPool
from baton.runtime.cards import Task
from baton.runtime.embeddings import EncoderInput
from baton.runtime.tasks import race
from baton.runtime.telemetry import tracing


def embedding_routes(dispatcher: EmbeddingDispatcher, lanes: TokenizerPool) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    async def answer(task: Task, operation: str, body: EncoderBody, record: Record) -> Response:
        def tokenize(version: Version) -> list[EncoderInput]:
            assert version.card.encoder
            writer = EncoderInputBuilder(
                version.codec.tokenizer, version.card, body.truncate_prompt_tokens
            )
            return body.to_inputs(writer, version.card.encoder)

        async def render(version: Version) -> list[EncoderInput]:
            with tracing.span("tokenize"):
                return await lanes.run(body.size(), partial(tokenize, version))

        def write() -> bytes:
            encoder = rendering.version.card.encoder
            assert encoder
            usage = dict.fromkeys(("prompt_tokens", "total_tokens"), record.prompt_tokens)
            head = {"id": f"{task}-{record.id}", "model": body.model or record.model}
            head["system_fingerprint"] = rendering.version.id
            return to_json(head | body.results(vectors, encoder) | {"usage": usage})

        span = tracing.current().span
        with dispatcher.monitor.receiving(record):
            target = await find_target(dispatcher.catalog, body.model, task, record)
            span.update_name(f"{operation} {record.model}")
            rendering = await render_for(target, render)
        described = {"gen_ai.operation.name": operation, "gen_ai.request.model": record.model}
        tracing.annotate(span, described)
        vectors = await dispatcher.run(rendering, record)
        span.set_attribute("gen_ai.usage.input_tokens", record.prompt_tokens)
        content = await lanes.run(vectors.size, write)
        headers = {"x-baton-version": rendering.version.id}
        return Response(content, media_type="application/json", headers=headers)

    async def reply(task: Task, operation: str, body: EncoderBody, http: Request) -> Response:
        """Stops as soon as the client leaves. Until then, the body keeps its room."""
        response = Response(status_code=499)  # As nginx has it. Nobody is there to read it.

        async def work() -> None:
            nonlocal response
            response = await answer(task, operation, body, Record(http.scope["request_id"]))

        async def client_left() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass

        await race(work(), client_left())
        return response

    @routes.post("/embeddings", tags=["OpenAI"], responses={200: {"model": EmbeddingList}})
    async def create_embeddings(body: EmbeddingBody, http: Request) -> Response:
        """A vector for each input."""
        return await reply("embed", "embeddings", body, http)

    @routes.post("/rerank", tags=["Reranking"], responses={200: {"model": Ranking}})
    async def rerank(body: RerankBody, http: Request) -> Response:
        """Score each document against a query, with a cross-encoder."""
        return await reply("rerank", "rerank", body, http)

    return routes
