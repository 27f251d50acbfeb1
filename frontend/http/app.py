"""The routes, put together."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from baton.frontend.console.routes import add_console
from baton.frontend.dialects import errors
from baton.frontend.dispatch import Dispatcher
from baton.frontend.encoding import EncodingDispatcher
from baton.frontend.health import Health
from baton.frontend.http.admin_routes import admin_routes
from baton.frontend.http.encoding_routes import encoding_routes
from baton.frontend.http.gate import PROBES, Gate
from baton.frontend.http.generation_routes import generation_routes
from baton.frontend.http.intake import RequestScopes
from baton.frontend.http.model_routes import model_routes
from baton.frontend.http.probe_routes import probe_routes
from baton.frontend.text.lanes import Lanes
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
    lanes = Lanes()
    app.include_router(generation_routes(dispatcher, lanes))
    encoding = EncodingDispatcher(dispatcher.catalog, dispatcher.monitor, settings)
    app.include_router(encoding_routes(encoding, lanes))
    app.include_router(model_routes(dispatcher.catalog, lanes))
    app.include_router(probe_routes(health, dispatcher.monitor.metrics))
    app.include_router(admin_routes(health, dispatcher, lanes, settings))
    add_console(app)
    if settings.api_key or settings.admin_key:
        _describe_keys(app)
    # Starlette logs only what reaches the handler for `Exception`, so expected kinds are listed.
    for kind in BatonError, HTTPException, RequestValidationError, Exception:
        app.add_exception_handler(kind, errors.respond)
    return RequestScopes(Gate(app, settings), tracer)  # Outermost, so that even a 500 has its id.


def _describe_keys(app: FastAPI) -> None:
    """So that /docs offers to send one. The framework knows nothing of the gate."""
    describe = app.openapi

    def describe_with_keys() -> dict[str, Any]:
        schema = describe()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path in schema["paths"].keys() - PROBES:
            for operation in schema["paths"][path].values():
                operation["security"] = [{"key": []}]
        return schema

    app.openapi = describe_with_keys  # type: ignore[method-assign]
