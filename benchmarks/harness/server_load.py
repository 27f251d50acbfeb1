"""The loads under which whole servers are compared. Every request must succeed."""

import random
import sys
from collections.abc import Callable, Mapping
from functools import partial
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
    """Output tokens per second of 16 requests sent at once."""
    target = BenchServer(server.url, extra_body=body or {})
    duration_s = _duration_s(target, prompt_tokens, output_tokens, STREAMS, STREAMS, tries)
    return STREAMS * output_tokens / duration_s


def _one_at_a_time(
    prompt_tokens: int, output_tokens: int, count: int, server: Server, tries: int = 1
) -> float:
    """Tokens per second, of the prompt or of the reply, whichever is the longer."""
    duration_s = _duration_s(BenchServer(server.url), prompt_tokens, output_tokens, count, 1, tries)
    return count * max(prompt_tokens, output_tokens) / duration_s


def _duration_s(
    target: BenchServer,
    prompt_tokens: int,
    output_tokens: int,
    count: int,
    streams: int,
    tries: int,
) -> float:
    for tries_left in reversed(range(tries)):
        calls = [BenchRequest(random_prompt(prompt_tokens), output_tokens) for _ in range(count)]
        measured = uvloop.run(measure(target, closed_loop(calls, streams)))
        if not (measured.failures and tries_left):
            break
        print(f"a run is repeated: {measured.failures[0].error}", file=sys.stderr)
    return measured.checked().duration_s


LOADS: dict[str, Callable[..., float]] = {
    "One prompt of 512": partial(_one_at_a_time, 512, 1, 2),
    "One stream, 16 in and 128 out": partial(_one_at_a_time, 16, 128, 1),
    "16 streams, 32 in and 64 out": partial(output_rate, prompt_tokens=32),
    "16 streams, 256 in and 64 out": output_rate,
}
