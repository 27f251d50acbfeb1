"""What every request goes through first: its id and trace, and its body's limits and parser."""

import logging
import secrets
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.frontend.http.bodies import BodyRoom, JsonRequest
from baton.runtime.telemetry.tracing import Carrier, Tracer

log = logging.getLogger(__name__)


class RequestContextMiddleware:
    """Gives each request its id, and each call of the model a trace.

    Ids are always the server's own: two clients may well send the same one.
    """

    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app, self._tracer, self._body_room = app, tracer, BodyRoom()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["request_id"] = secrets.token_hex(12)
        # Probes and the console poll without end, and would bury the traces that matter.
        is_traced = scope["method"] == "POST" and scope["path"].startswith("/v1/")
        tracer = self._tracer if is_traced else Tracer()

        # The framework wraps `send` three times, to see a reply begin. Tokens need not pass there.
        scope["send_body"] = send
        scope["body_room"] = self._body_room

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                span.set_attribute("http.response.status_code", message["status"])
            await send(message)

        with tracer.serving("POST", request_id, _caller(scope)) as span:
            try:
                await self._app(scope, receive, send_with_id)
            except Exception:  # The client has had its 500. Here the log line still gets the ids.
                log.exception("the request failed")
            finally:
                del scope["send_body"]  # It refers to the scope, and collections are rare.


def _caller(scope: Scope) -> Carrier:
    """A header that is sent twice counts as one list, which for `traceparent` is not valid."""
    headers = Headers(scope=scope)
    return {name: ",".join(headers.getlist(name)) for name in ("traceparent", "tracestate")}


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            strict = JsonRequest(request, request.scope["body_room"])
            try:
                await strict.read()
                return await handle(strict)
            except Exception as error:
                _let_go_of_body(error)
                raise
            finally:  # The reply is sent after this, so a long stream does not hold on to its body.
                strict.release()

        return handle_strictly if self.body_field else handle


def _let_go_of_body(error: Exception) -> None:
    """An error's frames hold it, often in a cycle, and collections are rare."""
    traceback.clear_frames(error.__traceback__)
    for problem in error.errors() if isinstance(error, RequestValidationError) else ():
        if isinstance(cause := problem.get("ctx", {}).get("error"), Exception):
            cause.__traceback__ = None
