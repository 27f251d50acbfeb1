"""Our spans against the SDK's own, under the same variables."""

import itertools
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from baton.runtime.errors import Unavailable
from baton.runtime.telemetry import tracing
from baton.runtime.telemetry.spans import SpanRecorder

PARENT = f"00-{'1' * 32}-{'2' * 16}"
CALLERS = [
    {},
    {"traceparent": f"{PARENT}-00"},
    {"traceparent": f"{PARENT}-01", "tracestate": "a=b"},
    {"traceparent": f"{PARENT}-03"},
]


class CountedIds(RandomIdGenerator):
    def __init__(self):
        self.generate_span_id = itertools.count(1).__next__
        self.generate_trace_id = itertools.count(1, 2**62 + 1).__next__


def record(make_source):
    exporter, carriers = InMemorySpanExporter(), []
    provider = TracerProvider(id_generator=CountedIds(), shutdown_on_exit=False)
    tracer = tracing.Tracer(make_source(provider, SimpleSpanProcessor(exporter)))
    for caller in CALLERS * 4:
        with pytest.raises(Unavailable), tracer.serving("POST", "id", caller) as root:  # noqa: PT012
            root.update_name("chat")
            tracing.annotate(root, {"text": "a long text", "list": ["stop"], "n": 1, "no": None})
            carriers.append(tracing.carrier())
            with tracing.span("route"):
                raise Unavailable("no worker")
    spans = [json.loads(span.to_json()) for span in exporter.get_finished_spans()]
    return carriers, [span | {"start_time": 0, "end_time": 0, "resource": 0} for span in spans]


def sdk_tracer(provider, processor):
    provider.add_span_processor(processor)
    return provider.get_tracer("baton")


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "OTEL_TRACES_SAMPLER=always_on",
        "OTEL_TRACES_SAMPLER=always_off",
        "OTEL_TRACES_SAMPLER=traceidratio OTEL_TRACES_SAMPLER_ARG=0.4",
        "OTEL_TRACES_SAMPLER=parentbased_traceidratio OTEL_TRACES_SAMPLER_ARG=0.4",
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT=3",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=2",
    ],
)
def test_spans_and_carriers_are_those_of_the_sdk(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert record(SpanRecorder) == record(sdk_tracer)
