"""`/admin`: the routes for operators, behind one check."""

from fastapi import APIRouter, Depends

from baton.frontend.dispatch import Dispatcher
from baton.frontend.health import Health
from baton.frontend.http.access import OperatorCheck
from baton.frontend.http.router_routes import router_routes
from baton.frontend.http.traffic_routes import traffic_routes
from baton.frontend.http.worker_routes import worker_routes
from baton.runtime.settings import Settings


def admin_routes(health: Health, dispatcher: Dispatcher, settings: Settings) -> APIRouter:
    check = Depends(OperatorCheck(settings))
    routes = APIRouter(prefix="/admin", tags=["Admin"], dependencies=[check])
    routes.include_router(worker_routes(health))
    routes.include_router(traffic_routes(dispatcher.monitor, settings.trace_url))
    routes.include_router(router_routes(dispatcher.catalog, dispatcher))
    return routes
