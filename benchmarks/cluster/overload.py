"""Goodput as the offered load rises to ten times what the workers can do.

One prefill and two decode mock workers, at a fifth of an H100's speed, get Poisson arrivals of 500
tokens in and 48 out. Capacity is the most that they finish with no latency target. Goodput counts
the requests whose first token and mean inter-token latency are within five times those of the idle
cluster, over a window of 20 s. The window opens after 5 s, or after 135 s for the flood under
`auto`. Refusals are timed at the client, from when it connects. Each row is one run.
"""

import asyncio
import gc
import random
import sys
from dataclasses import dataclass
from itertools import accumulate, count

import numpy as np
import uvloop
from harness.admin import Admin, open_admin, running_cluster
from harness.mock_cluster import random_texts
from harness.rounds import table
from harness.servers import NO_SPECULATION

from baton.planner.autoscale.sizing import TARGET_SLACK
from baton.planner.bench.client import BenchRequest, RequestResult
from baton.planner.bench.goodput import GoodputTargets
from baton.planner.bench.load import closed_loop, measure, open_loop

# Slow workers, so that ten times their capacity leaves two cores room for the client.
_CLUSTER = "--engine=mock", "--mock-speedup=0.2", "--prefill=1", "--decode=2", NO_SPECULATION
_NUM_WORKERS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 3, 500, 48
_WINDOW_S, _TAIL_S = 20, 6
# The policy, the load as a multiple of capacity, and the seconds before the window.
_RUNS = [
    *(("auto", share, 5) for share in (0.6, 0.8)),
    *(("strict", share, 5) for share in (1, 2, 10)),
    ("auto", 10, 135),
]
_seeds = count()


@dataclass(frozen=True, slots=True)
class _Run:
    goodput: float
    num_served: int
    refusals_ms: list[float]
    recovery_s: float | None  # From the start until requests met their targets again.


def _calls(number: int) -> list[BenchRequest]:
    texts = random_texts(number, _PROMPT_TOKENS, next(_seeds))
    return [BenchRequest(text, _OUTPUT_TOKENS) for text in texts]


async def _targets(admin: Admin) -> GoodputTargets:
    idle = (await measure(admin.target, closed_loop(_calls(5), 1))).checked()
    gap_s = float(np.median([reply.mean_gap_s for reply in idle.replies]))
    ttft_s = float(np.median([reply.first_token_s for reply in idle.replies]))
    return GoodputTargets(1000 * TARGET_SLACK * ttft_s, 1000 * TARGET_SLACK * gap_s)


async def _capacity(admin: Admin) -> float:
    """Requests a second, with the workers never short of them, and however late they are."""
    replies = (await measure(admin.target, closed_loop(_calls(600), 160))).checked().replies
    ends_s = sorted(reply.sent_s + reply.elapsed_s for reply in replies)[100:-160]
    return (len(ends_s) - 1) / (ends_s[-1] - ends_s[0])


async def _offer(admin: Admin, targets: GoodputTargets, rate: float, warm_up_s: float) -> _Run:
    """Load goes on past the window. What has not ended by then has missed its targets."""
    rng, end_s = random.Random(next(_seeds)), warm_up_s + _WINDOW_S + _TAIL_S
    times_s = list(accumulate(rng.expovariate(rate) for _ in range(int(1.1 * rate * end_s))))
    workload, stop = open_loop(_calls(len(times_s)), times_s), asyncio.Event()
    asyncio.get_running_loop().call_later(end_s, stop.set)
    gc.collect()
    gc.disable()  # The client's own pauses would count as the server's.
    measured = await measure(admin.target, workload, stop=stop)
    gc.enable()
    replies = measured.replies
    print(f"the client lagged by up to {1000 * measured.max_lag_s:.0f} ms", file=sys.stderr)
    if failed := [reply for reply in replies if reply.error and not _was_refused(reply)]:
        sys.exit(f"a request failed: {failed[0].error}")
    counted = [reply for reply in replies if 0 <= reply.sent_s - warm_up_s < _WINDOW_S]
    good_s = [reply.sent_s for reply in replies if targets.are_met_by(reply)]
    gaps = zip(good_s[1:], np.diff(good_s), strict=True)
    await admin.wait_until_idle(_NUM_WORKERS)
    await asyncio.sleep(4)  # Until the flood is forgotten.
    return _Run(
        goodput=sum(map(targets.are_met_by, counted)) / _WINDOW_S,
        num_served=sum(not reply.error for reply in counted),
        refusals_ms=[1000 * reply.elapsed_s for reply in counted if _was_refused(reply)],
        recovery_s=max((time_s for time_s, gap_s in gaps if gap_s > 5), default=None),
    )


def _was_refused(reply: RequestResult) -> bool:
    return (reply.error or "").startswith("HTTP 429")


async def _sweep() -> str:
    with running_cluster(*_CLUSTER) as server:
        async with open_admin(server) as admin:
            targets, capacity = await _targets(admin), await _capacity(admin)
            runs = {}
            for admission, share, warm_up_s in _RUNS:
                await admin.set_policy(admission=admission)
                run = await _offer(admin, targets, share * capacity, warm_up_s)
                print(admission, share, run.goodput, run.num_served / _WINDOW_S, file=sys.stderr)
                runs[admission, share] = run
    peak = max(run.goodput for run in runs.values())
    rows = [
        [f"`{admission}`", f"{share:g}", f"{run.goodput:.1f}", f"{run.goodput / peak:.0%}"]
        + [f"{ms:.0f} ms" for ms in np.percentile(run.refusals_ms or [np.nan], [50, 99, 100])]
        for (admission, share), run in runs.items()
    ]
    headers = "Admission", "Load", "Goodput", "Of the peak", "Refusal: median", "p99", "Longest"
    recovery = "requests did not meet them again during the flood"
    if recovery_s := runs["auto", 10].recovery_s:
        recovery = f"the flood was {recovery_s:.0f} s old before requests met them again"
    return (
        f"{table(headers, rows).replace('nan ms', '')}\n\n"
        f"Capacity is {capacity:.1f} requests a second. The targets are {targets.ttft_ms:.0f} ms "
        f"to the first token and {targets.itl_ms:.0f} ms between tokens. Under `auto`, {recovery}."
    )


def sweep() -> str:
    return uvloop.run(_sweep())
