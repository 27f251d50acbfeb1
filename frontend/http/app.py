"""The routes, put together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from baton.frontend.console.routes import add_console
from baton.frontend.dispatch import Dispatcher
from baton.frontend.health import Health
from baton.frontend.http import errors
from baton.frontend.http.admin_routes import admin_routes
from baton.frontend.http.intake import RequestScopes
from baton.frontend.http.openai_routes import openai_routes
from baton.frontend.http.probe_routes import probe_routes
from baton.runtime.errors import BatonError
from baton.runtime.settings import Settings
from baton.runtime.tracing import Tracer


def make_app(health: Health, dispatcher: Dispatcher, settings: Settings, tracer: Tracer) -> ASGIApp:
    app = FastAPI(
        title="Baton",
        version=version("baton-serve"),
        docs_url=None,
        redoc_url=None,
        responses=errors.DOCUMENTED,
    )
    app.include_router(openai_routes(dispatcher.catalog, dispatcher))
    app.include_router(probe_routes(health, dispatcher.monitor.metrics))
    app.include_router(admin_routes(health, dispatcher, settings))
    add_console(app)
    # Starlette logs only what reaches the handler for `Exception`, so expected kinds are listed.
    for kind in BatonError, HTTPException, RequestValidationError, Exception:
        app.add_exception_handler(kind, errors.respond)
    return RequestScopes(app, tracer)  # Outermost, so that even a 500 has its id.
