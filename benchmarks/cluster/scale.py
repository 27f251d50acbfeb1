"""The CPU that a router and NATS spend on a large cluster.

A replay gives each worker a request every two seconds, with 12,000 tokens in and 200 out, and its
plans are timed. Reports are counted by the workers' own rule, with four more a second for each
worker. A sample of them, with blocks of 16 tokens, goes through a real NATS server to a listener in
another process, at 2,000 a second. A share of a core is the cost times the rate, so above 100% one
process cannot keep up.
"""

import asyncio
import math
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, cycle
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import psutil
import uvloop
from harness.rounds import table

from baton.planner.replay.simulation import Scenario, replay
from baton.planner.replay.virtual_worker import VirtualWorker
from baton.router.index import KvIndex
from baton.router.plan import RoutingPlan, RoutingRequest
from baton.router.router import Router
from baton.router.worker_view import WorkerView
from baton.runtime.cards import Peer, WorkerCard
from baton.runtime.events.nats_bus import open_nats
from baton.runtime.events.nats_messages import split_report
from baton.runtime.events.reports import Report
from baton.runtime.settings.router import RouterSettings
from baton.runtime.timing import H100_8B
from baton.runtime.traffic_trace import TRACE_BLOCK_SIZE, RecordedRequest

_RATE_PER_WORKER, _PROMPT_TOKENS, _REPLY_TOKENS, _SECONDS = 0.5, 12_000, 200, 4
_NAMES_PER_BLOCK = TRACE_BLOCK_SIZE // 16
_SENDERS, _GAP_S, _LISTEN_S = 100, 0.05, 3.0


@dataclass(slots=True)
class _Tally:
    plan_s: list[float] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)  # Those that told of a change.
    card: WorkerCard | None = None


def limits() -> str:
    rows = []
    with _nats() as (url, server):
        for num_workers in 10, 100, 1000:
            tally = _replay(num_workers)
            plans_per_s, plan_s = _RATE_PER_WORKER * num_workers, fmean(tally.plan_s)
            reports_per_s = len(tally.reports) / len(tally.plan_s) * plans_per_s + 4 * num_workers
            sample = random.Random(0).choices(tally.reports, k=1000)
            listen_s, nats_s = uvloop.run(_listen(url, server, tally, sample))
            size = fmean(len(split_report(each, 1 << 20)[0]) for each in map(_inflated, sample))
            shares = plans_per_s * plan_s, reports_per_s * listen_s, reports_per_s * nats_s
            rows.append(
                [
                    f"{num_workers:,}",
                    *(f"{plans_per_s:,.0f}", f"{1000 * plan_s:.2f}", f"{shares[0]:.0%}"),
                    *(f"{reports_per_s:,.0f}", f"{1e6 * listen_s:.0f}", f"{shares[1]:.0%}"),
                    *(f"{reports_per_s * size / 1e6:.1f}", f"{shares[2]:.0%}"),
                ]
            )
    plans, reports = ("Plans/s", "ms each", "Of a core"), ("Reports/s", "µs each", "Of a core")
    return table(["Workers", *plans, *reports, "MB/s", "NATS, of a core"], rows)


def _replay(num_workers: int) -> _Tally:
    rng, ids, trace, now_ms = random.Random(0), count(1), [], 0.0
    for _ in range(max(500, round(_RATE_PER_WORKER * num_workers * _SECONDS))):
        now_ms += rng.expovariate(_RATE_PER_WORKER * num_workers / 1000)
        length = round(_PROMPT_TOKENS * rng.uniform(0.5, 1.5))
        hash_ids = [0, *(next(ids) for _ in range(length // TRACE_BLOCK_SIZE - 1))]
        sizes = {"input_length": length, "output_length": _REPLY_TOKENS}
        trace.append(RecordedRequest(timestamp=now_ms, hash_ids=hash_ids, **sizes))
    tally, plan, report = _Tally(), Router.plan, VirtualWorker.report
    announce, told = VirtualWorker._announce, dict[str, tuple[float, object]]()

    def timed(router: Router, prompt: RoutingRequest, now_ms: float) -> RoutingPlan:
        began = time.process_time()
        planned = plan(router, prompt, now_ms)
        tally.plan_s.append(time.process_time() - began)
        return planned

    def counted(worker: VirtualWorker) -> None:
        """By the reporter's rule: on any news, but not twice in 10 ms."""
        announce(worker)
        load, (told_ms, before) = worker.load(), told.get(worker.card.id, (-math.inf, None))
        gist = load.streams, load.running, load.queue
        if gist != before and worker._clock.now_ms - told_ms >= 10:
            told[worker.card.id], tally.card = (worker._clock.now_ms, gist), worker.card
            tally.reports.append(Report(0, False, [], [], load, worker.timing))

    def named(worker: VirtualWorker) -> Report:
        made = report(worker)
        if made.stored and tally.reports:
            last = tally.reports[-1]
            tally.reports[-1] = replace(last, stored=[*last.stored, *made.stored])
        return made

    half, router = num_workers // 2, RouterSettings()
    with (
        patch.object(Router, "plan", timed),
        patch.multiple(VirtualWorker, _announce=counted, report=named),
    ):
        replay(trace, Scenario(half, half, 1 << 18, 256, H100_8B.timing, router))
    return tally


def _inflated(report: Report, before: Sequence[bytes] = ()) -> Report:
    """With blocks of 16 tokens, and as from a full pool, which loses one for each that it gains."""
    stored = [random.randbytes(16) for _ in range(len(report.stored) * _NAMES_PER_BLOCK)]
    return replace(report, stored=stored, removed=before or stored)


@dataclass(slots=True)
class _Sender:
    sample: Sequence[Report]
    number: int = 0  # Of its latest report.

    def snapshot(self) -> Report:
        return replace(self.sample[0], number=self.number, is_snapshot=True)

    async def reports(self) -> AsyncGenerator[Report]:
        await asyncio.sleep(2 + random.random() * _GAP_S)
        held: Sequence[bytes] = ()
        for each in cycle(random.sample(self.sample, len(self.sample))):
            report = _inflated(each, held) if each.stored else each
            held = report.stored or held
            self.number += 1
            yield replace(report, number=self.number)
            await asyncio.sleep(_GAP_S)


def _publish(url: str, sample: Sequence[Report]) -> None:
    async def publish() -> None:
        async with open_nats([url]) as bus:
            jobs = (bus.publish(f"w{n}", _Sender(sample)) for n in range(_SENDERS))
            tasks = [asyncio.ensure_future(job) for job in jobs]
            await asyncio.wait(tasks, timeout=_LISTEN_S + 4)

    uvloop.run(publish())


async def _listen(
    url: str, server: psutil.Process, tally: _Tally, sample: Sequence[Report]
) -> tuple[float, float]:
    """The seconds of CPU that one report takes a router, and the server."""
    assert tally.card
    index, view, heard = KvIndex(), WorkerView(tally.card, sample[0], 0), count()
    is_flowing = asyncio.Event()

    async def follow(name: str) -> None:
        async with aclosing(bus.reports(Peer(name, ""))) as reports:
            async for report in reports:
                view.apply(report, 0)
                index.update(name, report.stored, report.removed)
                next(heard)
                if report.number > 3:
                    is_flowing.set()

    def spent() -> tuple[int, float, float]:
        return next(heard), time.process_time(), sum(server.cpu_times()[:2])

    with ProcessPoolExecutor(1) as apart:
        apart.submit(_publish, url, sample)
        await asyncio.sleep(1)
        async with open_nats([url]) as bus:
            tasks = [asyncio.create_task(follow(f"w{n}")) for n in range(_SENDERS)]
            await asyncio.wait_for(is_flowing.wait(), 10)
            before = spent()
            ended, _ = await asyncio.wait(tasks, timeout=_LISTEN_S)
            num_heard, own_s, server_s = (b - a for a, b in zip(before, spent(), strict=True))
            assert not ended, [task.exception() for task in ended]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
    return own_s / num_heard, server_s / num_heard


@contextmanager
def _nats() -> Iterator[tuple[str, psutil.Process]]:
    unpacked = Path(sys.prefix, "servers/nats-server/usr/sbin")  # By the tests.
    if not (program := shutil.which("nats-server") or shutil.which("nats-server", path=unpacked)):
        sys.exit("this needs nats-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--addr", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"nats://127.0.0.1:{port}", psutil.Process(server.pid)
        finally:
            server.terminate()
