"""The load under which whole servers are compared: 16 requests sent at once."""

import random
import sys
from collections.abc import Mapping
from itertools import count

import psutil
import uvloop

from baton.planner.bench.client import BenchRequest, BenchServer
from baton.planner.bench.load import closed_loop, measure
from harness.servers import BATON, Server

STREAMS = 16
ONE_WORKER = [BATON, "serve", "--prefill=0"]
_seeds = count()


def decode_worker(server: Server) -> psutil.Process:
    children = psutil.Process(server.pid).children()
    (worker,) = (child for child in children if "decode-worker" in child.cmdline())
    return worker


def random_prompt(length: int) -> list[int]:
    """New each time, so that no prefix cache helps."""
    return random.Random(next(_seeds)).sample(range(100, 30_000), length)


def output_rate(
    server: Server,
    prompt_tokens: int = 256,
    output_tokens: int = 64,
    body: Mapping[str, object] | None = None,
    tries: int = 1,
) -> float:
    """Output tokens per second of 16 requests sent at once. Each must succeed."""
    for tries_left in reversed(range(tries)):
        calls = [BenchRequest(random_prompt(prompt_tokens), output_tokens) for _ in range(STREAMS)]
        target = BenchServer(server.url, extra_body=body or {})
        measured = uvloop.run(measure(target, closed_loop(calls, STREAMS)))
        if not (measured.failures and tries_left):
            break
        print(f"a run is repeated: {measured.failures[0].error}", file=sys.stderr)
    return measured.checked().output_tokens_per_s
