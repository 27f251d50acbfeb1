"""The cases that go through `baton serve`, and so show what the frontend and gRPC add."""

import sys
from collections.abc import Sequence
from statistics import median

import numpy as np
import uvloop
from harness.servers import running

from baton.planner.bench.client import BenchRequest, BenchServer, RequestResult
from baton.planner.bench.load import closed_loop, measure
from on_gpu.models import Model, Sizes
from on_gpu.report import Report


def measure_server(folder: str, model: Model, sizes: Sizes, report: Report) -> None:
    rng, most = np.random.default_rng(0), model.streams[-1]

    def prompts(count: int, length: int) -> list[list[int]]:
        rows: list[list[int]] = rng.integers(
            model.config["vocab_size"], size=(count, length)
        ).tolist()
        return rows

    def send(rows: Sequence[list[int]], max_tokens: int, at_once: int) -> Sequence[RequestResult]:
        workload = closed_loop((BenchRequest(row, max_tokens) for row in rows), at_once)
        return uvloop.run(measure(target, workload)).checked().replies

    command = [sys.executable, "-P", "-m", "baton", "serve", folder, "--load-format=dummy"]
    with running([*command, "--prefill=0"], "curl") as server:
        report.note("start-up", f"{server.ready_s:.1f} s", seconds=server.ready_s)
        body = {"temperature": 1.0, "top_p": 0.9}
        target = BenchServer(server.url, extra_body=body, timeout_s=sizes.timeout_s)
        for length in 16, sizes.prompt:
            with report.attempt(name := f"prompts of {length:,}, one at a time"):
                replies = send(prompts(1 + sizes.num_prompts, length), 1, 1)[1:]
                first_ms = 1e3 * median(reply.first_token_s for reply in replies)
                report.note(name, f"{first_ms:.1f} ms to the first token", first_ms=first_ms)
        rows = prompts(most, sizes.stream_prompt)
        for count in 1, model.streams[1], most:
            with report.attempt(name := f"{count} stream{'s' * (count > 1)}"):
                send(rows[:count], 1, count)  # It caches them, so that no prompt delays a stream.
                replies = send(rows[:count], 3 * sizes.timed_steps, count)
                first_ms = 1e3 * median(reply.first_token_s for reply in replies)
                token_ms = 1e3 * median(reply.mean_gap_s for reply in replies)
                text = f"{token_ms:.2f} ms a token, {first_ms:.1f} ms to the first (prompt cached)"
                report.note(name, text, token_ms=token_ms, first_ms=first_ms)
