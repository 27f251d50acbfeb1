"""Memory, descriptors and threads over half an hour of mixed traffic and faults.

Four mock workers get rounds of chats with shared prefixes, clients that disconnect, bad requests
and a flood. In each round one worker is killed or drained, and replaced. The surviving processes
are sampled at rest after each round, and the trend is a straight line through their resident
memory.

About half of a worker's trend is UCX's shared memory. Each connection within a host maps 4 MB,
whose pages become resident as messages pass.
"""

import asyncio
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import psutil
import uvloop
from harness.admin import Admin, Json, open_admin, running_cluster
from harness.mock_cluster import random_texts
from harness.rounds import table

from baton.planner.bench.client import BenchRequest
from baton.planner.bench.load import closed_loop, measure

_CLUSTER = "--engine=mock", "--prefill=1", "--decode=3", "--max-queued=16", "--max-num-seqs=32"
_NUM_WORKERS = 4
_WARM_UP_SHARE = 1 / 3  # Pools touch their pages, and the frontend's ten minutes of history fill.


@dataclass(frozen=True, slots=True)
class _Sample:
    minute: float
    resident_mb: float
    num_descriptors: int
    num_threads: int


async def _round(admin: Admin, number: int, victim: Json) -> Counter[str]:
    """Shared prefixes, clients that leave, bad requests, a flood, and a worker that goes."""
    rng, target = random.Random(number), admin.target
    starts = random_texts(8, 400, seed=number // 3)

    def calls(size: int) -> list[BenchRequest]:
        texts = random_texts(size, 200, rng.getrandbits(32))
        return [BenchRequest(rng.choice(starts) + text, rng.randint(16, 128)) for text in texts]

    async def upset() -> None:
        await asyncio.sleep(5)
        await admin.disrupt(victim, ["SIGKILL", "drain"][number % 2])

    await admin.set_policy(disaggregation=["always", "auto"][number % 3 == 0])
    steady, leaving, bad, _ = await asyncio.gather(
        measure(target, closed_loop(calls(1000), 32)),
        measure(replace(target, timeout_s=0.2), closed_loop(calls(300), 4)),
        measure(replace(target, extra_body={"top_p": 2}), closed_loop(calls(100), 1)),
        upset(),
    )
    flood = await measure(target, closed_loop(calls(1000), 400))
    replies = [reply for load in (steady, leaving, bad, flood) for reply in load.replies]
    return Counter((reply.error or "served").partition(":")[0] for reply in replies)


async def _soak(minutes: float) -> str:
    with running_cluster(*_CLUSTER, "--log-level=error") as server:
        async with open_admin(server) as admin:
            workers = sorted(await admin.workers(), key=lambda worker: worker["role"])[1:]
            processes = {"Supervisor": psutil.Process(server.pid)}
            (processes["Frontend"],) = (
                each for each in processes["Supervisor"].children() if "frontend" in each.cmdline()
            )
            for index, worker in enumerate(workers):
                processes[f"Worker {index + 1} ({worker['role']})"] = psutil.Process(worker["pid"])
            samples: dict[str, list[_Sample]] = {name: [] for name in processes}
            began_s, outcomes, lasting = (
                time.monotonic(),
                Counter[str](),
                {w["id"] for w in workers},
            )
            for number in count():
                (victim,) = (w for w in await admin.workers() if w["id"] not in lasting)
                outcomes += await _round(admin, number, victim)
                await admin.wait_until_idle(_NUM_WORKERS)
                minute = (time.monotonic() - began_s) / 60
                for name, each in processes.items():
                    resident_mb = each.memory_info().rss / 1e6
                    samples[name] += [
                        _Sample(minute, resident_mb, each.num_fds(), each.num_threads())
                    ]
                print(outcomes, [own[-1] for own in samples.values()], file=sys.stderr)
                if minute >= minutes:
                    break
    headers = "Process", "Resident MB", "Trend, MB an hour", "Descriptors", "Threads"
    rows = [_row(name, own, _WARM_UP_SHARE * minutes) for name, own in samples.items()]
    counts = ", ".join(f"{outcome}: {total:,}" for outcome, total in outcomes.most_common())
    return (
        f"{table(headers, rows)}\n\nFrom minute {_WARM_UP_SHARE * minutes:g} to minute "
        f"{minutes:g}. In all, {number + 1} workers went. Requests by outcome: {counts}."
    )


def _row(name: str, samples: list[_Sample], from_minute: float) -> list[str]:
    first, *_, last = warm = [sample for sample in samples if sample.minute >= from_minute]
    slope = np.polyfit([each.minute for each in warm], [each.resident_mb for each in warm], 1)[0]
    return [
        name,
        f"{first.resident_mb:.0f} to {last.resident_mb:.0f}",
        f"{60 * slope:+.1f}",
        f"{first.num_descriptors} to {last.num_descriptors}",
        f"{first.num_threads} to {last.num_threads}",
    ]


def soak(minutes: float = 30) -> str:
    return uvloop.run(_soak(minutes))
