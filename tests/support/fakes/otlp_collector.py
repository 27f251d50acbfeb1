"""An OTLP receiver on loopback, over HTTP and gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import (
    add_TraceServiceServicer_to_server,
)


@dataclass
class Span:
    service: str
    name: str
    trace_id: str
    id: str
    parent_id: str
    start_ns: int
    end_ns: int
    attributes: dict
    failure: str | None


def _value(value):
    held = getattr(value, value.WhichOneof("value"))
    return [_value(each) for each in held.values] if value.HasField("array_value") else held


def _attributes(message):
    return {each.key: _value(each.value) for each in message.attributes}


class Collector:
    def __init__(self):
        self.spans, self.bytes, self.num_calls = [], b"", 0
        self.status = 200
        self.answering = threading.Event()  # Clear it for a collector that hangs.
        self.answering.set()

    def Export(self, request, context=None):
        self.num_calls += 1
        self.answering.wait()
        self.bytes += request.SerializeToString()
        self.spans += [
            Span(
                _attributes(group.resource)["service.name"],
                *(span.name, span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()),
                *(span.start_time_unix_nano, span.end_time_unix_nano, _attributes(span)),
                span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return otlp.ExportTraceServiceResponse()

    def named(self, name):
        return [span for span in self.spans if span.name.split()[0] == name]


@contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            status = collector.status
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    rpc = grpc.server(ThreadPoolExecutor(2))
    add_TraceServiceServicer_to_server(collector, rpc)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        ports = {"http/protobuf": http.server_port, "grpc": rpc.add_insecure_port("127.0.0.1:0")}
        collector.urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        rpc.start()
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            http.shutdown()
            rpc.stop(None)
