"""The outermost middleware, which gives each request an id and each model call a trace."""

import logging
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.runtime.telemetry.tracing import Carrier, Tracer

log = logging.getLogger(__name__)


def new_request_id() -> str:
    """A client's own `x-request-id` is never used, because two clients could send the same one."""
    return secrets.token_hex(12)


class RequestContextMiddleware:
    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app, self._tracer = app, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["request_id"] = new_request_id()
        # Probes and the console poll constantly, and their traces would bury the useful ones.
        is_traced = scope["method"] == "POST" and scope["path"].startswith("/v1/")
        tracer = self._tracer if is_traced else Tracer()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                span.set_attribute("http.response.status_code", message["status"])
            await send(message)

        scope["server_send"] = send  # For `Reply._stream`.
        with tracer.serving("POST", request_id, _trace_context(scope)) as span:
            try:
                await self._app(scope, receive, send_with_id)
            except Exception:  # The 500 is already sent. Logging here adds the request's ids.
                log.exception("the request failed")
            finally:
                del scope["server_send"]  # It refers to the scope, which makes a reference cycle.


def _trace_context(scope: Scope) -> Carrier:
    """Repeated headers are joined with commas, so a repeated `traceparent` is invalid."""
    headers = Headers(scope=scope)
    return {name: ",".join(headers.getlist(name)) for name in ("traceparent", "tracestate")}
