"""Exports spans to a collector from the SDK's own thread, as the `OTEL_*` variables configure."""

import logging
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from baton.runtime.errors import SettingsError, one_line
from baton.runtime.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

_LAST_EXPORT_S = 1.0  # The longest that a collector can delay an exit.
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

# We check these ourselves. Given a bad value, the SDK would log a traceback or a secret header,
# and then carry on.
_VARIABLE_FORMATS = {
    r"OTEL_BSP_\w+": (r"\d+", "a whole number"),
    r"OTEL_TRACES_SAMPLER": (
        r"(?i)(parentbased_)?(always_on|always_off|traceidratio)",
        "always_on, always_off or traceidratio, with or without parentbased_ before it",
    ),
    r"OTEL_EXPORTER_OTLP_(TRACES_)?HEADERS": (r"( *[\w.-]+ *=[^,]*(,|$))+", "like a=1,b=2"),
}


@contextmanager
def exporting(kind: str, service: str) -> Iterator[Tracer]:
    _check_variables()
    try:
        provider = TracerProvider(
            resource=Resource.create({"service.name": service}).merge(
                OTELResourceDetector().detect()  # Again, so that the variables win over our name.
            ),
            shutdown_on_exit=False,
        )
        provider.add_span_processor(BatchSpanProcessor(exporter := _exporter(kind)))
    except (ValueError, OSError) as error:
        raise SettingsError(f"an OTEL_* variable is wrong: {one_line(error)}") from error
    log.info("spans go to %s", exporter.target)
    captures_text = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")
    try:
        yield Tracer(provider.get_tracer("baton"), captures_text)
    finally:
        last_export = threading.Thread(target=provider.shutdown, daemon=True)
        last_export.start()
        last_export.join(_LAST_EXPORT_S)


def _check_variables() -> None:
    for variable, value in os.environ.items():
        for names, (form, description) in _VARIABLE_FORMATS.items():
            if value and re.fullmatch(names, variable) and not re.fullmatch(form, value.strip()):
                raise SettingsError(f"{variable} must be {description}")


def _exporter(kind: str) -> "_OutageLogger":
    """Imports only the exporter that is used. Each exporter reads its own variables."""
    if kind == "zipkin":
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        url = _endpoint("OTEL_EXPORTER_ZIPKIN_ENDPOINT")
        return _OutageLogger(ZipkinExporter(), f"Zipkin at {url}")
    variable, protocol = _first_set(*_otlp("PROTOCOL"))
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        url = _endpoint(*_otlp("ENDPOINT"), needs_scheme=False)
        return _OutageLogger(over_grpc.OTLPSpanExporter(), f"OTLP over gRPC at {url}")
    if protocol not in ("", "http/protobuf"):
        raise SettingsError(f"{variable} is {protocol!r}; it must be http/protobuf or grpc")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    url = _endpoint(*_otlp("ENDPOINT"))
    return _OutageLogger(over_http.OTLPSpanExporter(), f"OTLP over HTTP at {url}")


def _otlp(setting: str) -> tuple[str, str]:
    return f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"


def _first_set(*variables: str) -> tuple[str, str]:
    values = ((name, os.environ.get(name, "").strip()) for name in variables)
    return next(((name, value) for name, value in values if value), ("", ""))


def _endpoint(*variables: str, needs_scheme: bool = True) -> str:
    """Checks the collector's URL, and returns it without credentials so that it can be logged."""
    variable, url = _first_set(*variables)
    if url and needs_scheme and not re.match(r"https?://[^/:]", url, re.IGNORECASE):
        raise SettingsError(f"{variable} must begin with http:// or https://, and a host")
    return re.sub(r"[^/]*@|\?.*", "", url) or "its usual port on localhost"


class _OutageLogger(SpanExporter):
    """Logs when an outage starts and ends. The SDK would log every retry and dropped span."""

    def __init__(self, exporter: SpanExporter, target: str) -> None:
        self._exporter, self.target = exporter, target
        self._is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            result = self._exporter.export(spans)
        except Exception as error:  # The Zipkin exporter lets its HTTP client's errors through.
            log.debug("the export failed: %s", one_line(error))
            result = SpanExportResult.FAILURE
        was_failing, self._is_failing = self._is_failing, result is SpanExportResult.FAILURE
        if self._is_failing and not was_failing:
            log.warning("%s is not taking spans; check its address and path", self.target)
        elif was_failing and not self._is_failing:
            log.info("%s is taking spans again", self.target)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()
