"""Tracks the current request and its OpenTelemetry span in a context variable.

A service enters `Tracer.serving` where a request arrives in its process. Code called from there
can use `span` and `carrier` without being passed a tracer. Outside a request, they do nothing.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, SpanKind, StatusCode
from opentelemetry.trace import Span as Span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.runtime.errors import RequestError, one_line
from baton.runtime.timing import now_ms

Attributes = Mapping[str, str | bool | int | float | list[str] | None]
Carrier = Mapping[str, str]  # W3C Trace Context: `traceparent` and `tracestate`.

_W3C = TraceContextTextMapPropagator()


@dataclass(frozen=True, slots=True)
class Tracer:
    """The default tracer records nothing, but still propagates a client's trace context."""

    source: trace.Tracer = field(default_factory=trace.NoOpTracer)
    captures_text: bool = False

    def serving(self, name: str, request_id: str, caller: Carrier) -> AbstractContextManager[Span]:
        """Opens this process's top span for a request, as a child of `caller` if that is valid."""
        started = self.source.start_span(name, _W3C.extract(caller), SpanKind.SERVER)
        started.set_attribute("baton.request.id", request_id)
        return _entered(Scope(self, request_id, started))


class Scope(NamedTuple):
    tracer: Tracer
    request_id: str
    span: Span

    @property
    def trace_id(self) -> str | None:
        context = self.span.get_span_context()
        return trace.format_trace_id(context.trace_id) if context.is_valid else None

    @property
    def context(self) -> Context:
        return trace.set_span_in_context(self.span, Context())


_OUTSIDE = Scope(Tracer(), "", INVALID_SPAN)
_scope: ContextVar[Scope] = ContextVar("scope", default=_OUTSIDE)


def current() -> Scope:
    return _scope.get()


def span(name: str) -> AbstractContextManager[Span]:
    """Opens a child span. Do not yield inside the block: another task might resume there."""
    scope = current()
    if not scope.span.is_recording():
        return nullcontext(INVALID_SPAN)
    return _entered(scope._replace(span=scope.tracer.source.start_span(name, scope.context)))


def add_span(name: str, start_ms: float, end_ms: float, attributes: Attributes) -> None:
    """Records a child span for work that has already ended. The times come from `now_ms`."""
    scope, epoch_ns = current(), time.time_ns() - round(1e6 * now_ms())
    if scope.span.is_recording():
        start_ns, end_ns = (epoch_ns + round(1e6 * ms) for ms in (start_ms, end_ms))
        added = scope.tracer.source.start_span(name, scope.context, start_time=start_ns)
        annotate(added, attributes)
        added.end(end_ns)


def annotate(target: Span, attributes: Attributes) -> None:
    if target.is_recording():
        target.set_attributes({k: v for k, v in attributes.items() if v is not None})


def mark_failed(target: Span, error: Exception) -> None:
    target.set_attribute("error.type", type(error).__name__)
    # The message of a RequestError may quote the prompt, so it stays out of the trace.
    description = None if isinstance(error, RequestError) else one_line(error)
    target.set_status(StatusCode.ERROR, description)


def carrier() -> Carrier:
    """Returns the headers with which another process continues the trace from the current span."""
    headers: dict[str, str] = {}
    _W3C.inject(headers, current().context)
    return headers


@contextmanager
def _entered(scope: Scope) -> Iterator[Span]:
    token = _scope.set(scope)
    try:
        yield scope.span
    except Exception as error:
        mark_failed(scope.span, error)
        raise
    finally:
        _scope.reset(token)
        scope.span.end()
