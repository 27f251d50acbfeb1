"""What tracing every request adds to the frontend's CPU time.

Two clusters take the 64-stream load of frontend.py side by side, each at half the pace. One of them
sends every request's spans to a collector over OTLP.
"""

import asyncio
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import uvloop
from harness.isolation import isolated
from harness.mock_cluster import (
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    STREAMS,
    Frontend,
    model_folder,
    prose_texts,
    running_baton,
)

_SPEEDUP = 0.5  # Two clusters at half the pace load the machine as one does at the full pace.
_LAST_BATCH_S = 15


class _Sink(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    num_requests = 0  # Traced by the frontend: only its top span has this attribute.

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        _Sink.num_requests += body.count(b"gen_ai.operation.name")
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")


@contextmanager
def _collector() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def tables(pairs: int) -> dict[str, str]:
    model_folder()
    return isolated(_tables, pairs)


def _tables(num_pairs: int) -> dict[str, str]:
    with (
        _collector() as url,
        running_baton(_SPEEDUP) as plain,
        running_baton(_SPEEDUP, OTEL_EXPORTER_OTLP_ENDPOINT=url) as traced,
    ):
        sides = plain, traced
        uvloop.run(_load_both(sides, seed=0))
        _await_spans(STREAMS)
        readings = []
        for number in range(1, num_pairs + 1):
            readings.append([side.cpu_s() for side in sides])
            uvloop.run(_load_both(sides, seed=number))
        _await_spans(STREAMS * (num_pairs + 1))  # Sending them is a part of the cost.
        readings.append([side.cpu_s() for side in sides])
    plain_us, traced_us = (
        [1e6 * (after - before) / (STREAMS * OUTPUT_TOKENS) for before, after in pairwise(side)]
        for side in zip(*readings, strict=True)
    )
    base_us = statistics.mean(plain_us)
    added = [(with_us - us) / base_us for us, with_us in zip(plain_us, traced_us, strict=True)]
    share, margin = statistics.mean(added), 2 * statistics.stdev(added) / num_pairs**0.5
    rows = (
        "| CPU per token, µs: not traced | Traced | Added | Within two standard errors | Pairs |",
        "|---:|---:|---:|---:|---:|",
        f"| {base_us:.1f} | {statistics.mean(traced_us):.1f} | {share:.1%} "
        f"| {share - margin:.1%} to {share + margin:.1%} | {num_pairs} |",
    )
    return {"tracing": "\n".join(rows)}


async def _load_both(sides: Sequence[Frontend], seed: int) -> None:
    """At the same time, since a machine's speed drifts by more than the effect within seconds."""
    texts = prose_texts(STREAMS, PROMPT_TOKENS, seed)
    async with asyncio.TaskGroup() as group:
        for side in sides[:: -1 if seed % 2 else 1]:
            group.create_task(side.run(texts, OUTPUT_TOKENS, STREAMS))


def _await_spans(num_requests: int) -> None:
    deadline = time.monotonic() + _LAST_BATCH_S
    while _Sink.num_requests != num_requests:
        if time.monotonic() > deadline:
            raise SystemExit(f"{_Sink.num_requests} of {num_requests} requests were traced")
        time.sleep(0.05)
