"""The routes, put together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from baton.frontend.catalog import Catalog
from baton.frontend.dispatch import Dispatcher
from baton.frontend.http import errors
from baton.frontend.http.admin_routes import admin_routes
from baton.frontend.http.intake import RequestIds
from baton.frontend.http.openai_routes import openai_routes
from baton.frontend.http.probe_routes import probe_routes
from baton.frontend.membership import Membership
from baton.runtime.errors import BatonError


def make_app(
    catalog: Catalog, membership: Membership, dispatcher: Dispatcher, admin_key: str | None
) -> ASGIApp:
    app = FastAPI(
        title="Baton", version=version("baton-serve"), redoc_url=None, responses=errors.DOCUMENTED
    )
    app.include_router(openai_routes(catalog, dispatcher))
    app.include_router(probe_routes(catalog, membership, dispatcher.metrics))
    app.include_router(admin_routes(catalog, membership, dispatcher, admin_key))
    # Starlette logs only what reaches the handler for `Exception`, so expected kinds are listed.
    for kind in BatonError, HTTPException, RequestValidationError, Exception:
        app.add_exception_handler(kind, errors.respond)
    return RequestIds(app)  # Outermost, so that even a 500 has its id.
