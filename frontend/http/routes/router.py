"""`/admin/router` and `/admin/route`: the policy, and what it would do."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Request
from pydantic import Discriminator, Tag

from baton.frontend.api.openai.body import ChatBody, CompletionBody
from baton.frontend.cluster.catalog import Catalog
from baton.frontend.dispatch.dispatcher import Dispatcher
from baton.frontend.dispatch.generation import render_choices
from baton.frontend.http.request_context import JsonRoute
from baton.frontend.http.routes.models import chat_or_text
from baton.frontend.telemetry.history import Record
from baton.frontend.text.tokenizer_pool import TokenizerPool
from baton.router.plan import Candidate, RoutingPlan
from baton.runtime.settings.router import RouterSettings

Json = dict[str, Any]


EitherBody = Annotated[
    Annotated[ChatBody, Tag("<chat>")] | Annotated[CompletionBody, Tag("<text>")],
    Discriminator(chat_or_text),
]


def router_routes(catalog: Catalog, dispatcher: Dispatcher, lanes: TokenizerPool) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.get("/router")
    async def get_policy() -> RouterSettings:
        """The policy in force."""
        return await dispatcher.routing.change_policy({})

    @routes.patch("/router")
    async def change_policy(
        changes: Annotated[Json, Body(examples=[{"disaggregation": "auto"}])],
    ) -> RouterSettings:
        """Change some keys, until a restart or the next edit of the config file's policy."""
        return await dispatcher.routing.change_policy(changes)

    @routes.post("/route")
    async def plan_request(body: EitherBody, http: Request) -> Json:
        """The plan that a chat or completion would get now. Nothing runs."""
        record = Record(http.scope["request_id"])
        rendering = await render_choices(
            catalog, lanes, body.model, body.to_generation_request(), record, commit=False
        )
        version, request = rendering.version, rendering.rendered[0].request
        plan = describe_plan(await dispatcher.preview(version, request))
        return plan | {"version": version.id, "tokens": {"prompt": len(request.prompt)}}

    return routes


def describe_plan(plan: RoutingPlan) -> Json:
    def describe(candidate: Candidate) -> Json:
        rounded = (round(value, 2) if isinstance(value, float) else value for value in candidate)
        return dict(zip(candidate._fields, rounded, strict=True))

    return {
        "decode_worker": plan.chosen.decode,
        "prefill_worker": plan.chosen.prefill,
        "plan": describe(plan.chosen),
        "candidates": [describe(each) for each in sorted(plan.candidates, key=lambda c: c.cost)],
    }
