"""The routes, put together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from baton.frontend.api import errors
from baton.frontend.cluster.health import Health
from baton.frontend.console.routes import add_console
from baton.frontend.dispatch.dispatcher import Dispatcher
from baton.frontend.dispatch.embeddings import EmbeddingDispatcher
from baton.frontend.http.auth import AuthMiddleware
from baton.frontend.http.openapi import complete_openapi
from baton.frontend.http.request_context import RequestContextMiddleware
from baton.frontend.http.routes.admin import admin_routes
from baton.frontend.http.routes.embeddings import embedding_routes
from baton.frontend.http.routes.generation import generation_routes
from baton.frontend.http.routes.models import model_routes
from baton.frontend.http.routes.probes import probe_routes
from baton.frontend.text.tokenizer_pool import TokenizerPool
from baton.runtime.errors import BatonError
from baton.runtime.settings.commands import FrontendSettings
from baton.runtime.telemetry.tracing import Tracer


def make_app(
    health: Health, dispatcher: Dispatcher, settings: FrontendSettings, tracer: Tracer
) -> ASGIApp:
    app = FastAPI(
        title="Baton",
        version=version("baton-serve"),
        docs_url=None,
        redoc_url=None,
        responses=errors.DOCUMENTED,
    )
    lanes = TokenizerPool()
    app.include_router(generation_routes(dispatcher, lanes))
    encoding = EmbeddingDispatcher(dispatcher.catalog, dispatcher.monitor, settings)
    app.include_router(embedding_routes(encoding, lanes))
    app.include_router(model_routes(dispatcher.catalog, lanes))
    app.include_router(probe_routes(health, dispatcher.monitor.metrics))
    app.include_router(admin_routes(health, dispatcher, lanes, settings))
    add_console(app)
    complete_openapi(app, has_keys=bool(settings.api_key or settings.admin_key))
    # Starlette logs only what reaches the handler for `Exception`, so expected kinds are listed.
    for kind in BatonError, HTTPException, RequestValidationError, Exception:
        app.add_exception_handler(kind, errors.respond)
    return RequestContextMiddleware(
        AuthMiddleware(app, settings), tracer
    )  # Outermost, so that even a 500 has its id.
