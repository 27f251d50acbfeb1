"""`/admin`: the routes for operators. The gate decides who they are."""

from fastapi import APIRouter

from baton.frontend.dispatch import Dispatcher
from baton.frontend.health import Health
from baton.frontend.http.router_routes import router_routes
from baton.frontend.http.traffic_routes import traffic_routes
from baton.frontend.http.worker_routes import worker_routes
from baton.frontend.text.lanes import Lanes
from baton.runtime.settings import Settings


def admin_routes(
    health: Health, dispatcher: Dispatcher, lanes: Lanes, settings: Settings
) -> APIRouter:
    routes = APIRouter(prefix="/admin", tags=["Admin"])
    routes.include_router(worker_routes(health))
    routes.include_router(traffic_routes(dispatcher.monitor, settings.trace_url))
    routes.include_router(router_routes(dispatcher.catalog, dispatcher, lanes))
    return routes
