"""`/admin`: the routes for operators. The gate decides who they are."""

from fastapi import APIRouter

from baton.frontend.cluster.health import Health
from baton.frontend.dispatch.dispatcher import Dispatcher
from baton.frontend.http.routes.router import router_routes
from baton.frontend.http.routes.traffic import traffic_routes
from baton.frontend.http.routes.workers import worker_routes
from baton.frontend.text.tokenizer_pool import TokenizerPool
from baton.runtime.settings.frontend import HttpSection


def admin_routes(
    health: Health, dispatcher: Dispatcher, lanes: TokenizerPool, settings: HttpSection
) -> APIRouter:
    routes = APIRouter(prefix="/admin", tags=["Admin"])
    routes.include_router(worker_routes(health))
    routes.include_router(traffic_routes(dispatcher.monitor, settings.trace_url))
    routes.include_router(router_routes(dispatcher.catalog, dispatcher, lanes))
    return routes
