"""Recording spans for the SDK's processors and exporters.

The SDK's own spans take locks, clean every attribute and keep lists of events and links, at several
times the cost of these. Ours belong to one event loop, and hold only plain values.
"""

import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

_SCOPE = InstrumentationScope("baton")
_UNSET = Status()
_SAMPLE = Decision.RECORD_AND_SAMPLE


class SpanRecorder:
    """The provider supplies the sampler, the ids and the resource, as the variables set them."""

    def __init__(self, provider: TracerProvider, processor: SpanProcessor) -> None:
        self._sampler, self._ids = provider.sampler, provider.id_generator
        self._resource = _OneResource(provider.resource.attributes, provider.resource.schema_url)
        self._processor, self._limits = processor, SpanLimits()

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        *,
        start_time: int | None = None,
    ) -> trace.Span:
        above = trace.get_current_span(context)
        parent = above.get_span_context()
        trace_id, flags, state = parent.trace_id, parent.trace_flags, parent.trace_state
        if not isinstance(above, _Span):  # Within a process, a trace is sampled once.
            if not parent.is_valid:
                trace_id = self._ids.generate_trace_id()
                flags = TraceFlags(TraceFlags.RANDOM_TRACE_ID)
            decision = self._sampler.should_sample(context, trace_id, name, kind).decision
            flags = TraceFlags(flags & TraceFlags.RANDOM_TRACE_ID | (decision is _SAMPLE))
        own = SpanContext(trace_id, self._ids.generate_span_id(), False, flags, state)
        if not flags.sampled:
            return trace.NonRecordingSpan(own)
        start_ns = start_time or time.time_ns()
        return _Span(self, name, own, parent if parent.is_valid else None, kind, start_ns)

    def hand_over(self, span: "_Span", end_ns: int) -> None:
        most, longest = self._limits.max_span_attributes, self._limits.max_span_attribute_length
        attributes: Mapping[str, Any] = span.attributes
        if longest is not None or (most is not None and len(attributes) > most):
            attributes = BoundedAttributes(most, attributes, max_value_len=longest)
        ended = ReadableSpan(
            *(span.name, span.get_span_context(), span.parent, self._resource, attributes),
            kind=span.kind,
            status=span.status,
            start_time=span.start_ns,
            end_time=end_ns,
            instrumentation_scope=_SCOPE,
        )
        self._processor.on_end(ended)


class _OneResource(Resource):
    def __hash__(self) -> int:
        """Exporters hash it for each span, which the SDK does by writing it as JSON."""
        return id(self)


class _Span(trace.NonRecordingSpan):
    """What is not overridden, such as events and links, is dropped."""

    def __init__(
        self,
        recorder: SpanRecorder,
        name: str,
        context: SpanContext,
        parent: SpanContext | None,
        kind: SpanKind,
        start_ns: int,
    ) -> None:
        super().__init__(context)
        self.name, self.parent, self.kind, self.start_ns = name, parent, kind, start_ns
        self.attributes: dict[str, Any] = {}
        self.status = _UNSET
        self._recorder, self._has_ended = recorder, False

    def is_recording(self) -> bool:
        return not self._has_ended

    def update_name(self, name: str) -> None:
        self.name = name

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if not self._has_ended:  # From then on, the exporter's thread reads them.
            self.attributes.update(attributes)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if not self.status.description:  # The first cause is the one to keep.
            self.status = status if isinstance(status, Status) else Status(status, description)

    def end(self, end_time: int | None = None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._recorder.hand_over(self, end_time or time.time_ns())
