"""The longest pause that a client sees when its worker is killed, frozen or drained."""

import asyncio
from itertools import count
from statistics import median

import uvloop
from mock_cluster import random_texts
from operating import Operator, operating, running_cluster
from turns import ratio_text, table

from baton.planner.bench.load import BenchRequest, closed_loop, measure

_POOL = "--prefill=0", "--decode=2"
_BLOWS = {"Kill": "SIGKILL", "Drain": "drain", "Freeze": "SIGSTOP"}
_seeds = count()


async def _longest_pause_ms(operator: Operator, blow: str, streams: int, tokens: int) -> float:
    """Of the gaps that end after the blow, which falls once every stream is replying."""
    calls = [BenchRequest(text, 200) for text in random_texts(streams, tokens, next(_seeds))]
    clock = asyncio.get_running_loop().time
    began_s, load = (
        clock(),
        asyncio.create_task(measure(operator.target, closed_loop(calls, streams))),
    )
    while True:
        await asyncio.sleep(0.05)
        records = (await operator.get(f"requests?limit={streams}"))["requests"]
        if (
            sum(r["outcome"] == "running" and r["tokens"]["generated"] > 8 for r in records)
            == streams
        ):
            break
    (victim,) = (w for w in await operator.workers() if w["id"] == records[0]["decode_worker"])
    struck_s = clock() - began_s
    await operator.strike(victim, blow)
    replies = (await load).checked().replies
    if not (await operator.get(f"requests/{records[0]['id']}"))["handovers"]:
        raise SystemExit("the reply ended before the blow fell")
    if blow == "SIGSTOP":
        await operator.strike(victim, "SIGCONT")
    await operator.await_rest(2)
    return 1000 * max(
        gap_s
        for reply in replies
        for gap_s, ended_s in zip(reply.gaps_s, reply.token_times_s[1:], strict=True)
        if reply.sent_s + ended_s > struck_s
    )


async def _pauses(
    flags: tuple[str, ...], blows: list[str], streams: int, tokens: int, rounds: int
) -> dict[str, list[float]]:
    pauses: dict[str, list[float]] = {blow: [] for blow in blows}
    for number in range(rounds):  # A new cluster each time, or restarts would back off.
        with running_cluster(*_POOL, *flags) as server:
            async with operating(server) as operator:
                for blow in blows[:: -1 if number % 2 else 1]:
                    pause_ms = await _longest_pause_ms(operator, _BLOWS[blow], streams, tokens)
                    pauses[blow].append(pause_ms)
    return pauses


def _cell(pauses_ms: list[float]) -> str:
    return f"{median(pauses_ms):,.0f} ms (at most {max(pauses_ms):,.0f})"


def pauses(rounds: int) -> str:
    rows = []
    for streams, tokens in (1, 1000), (16, 256), (32, 1000):
        mock = uvloop.run(_pauses(("--engine=mock",), list(_BLOWS), streams, tokens, rounds))
        rows.append([f"Mock, {streams} x {tokens:,} tokens", *map(_cell, mock.values())])
    real = uvloop.run(_pauses((), ["Kill", "Drain"], 1, 2000, rounds))
    rows.append(["Real model, 1 x 2,000 tokens", *map(_cell, real.values()), ""])
    shares = [100 * pause_ms for pause_ms in real["Drain"]]
    return (
        f"{table(['Streams and their prompts', *_BLOWS], rows)}\n\n"
        f"On the real model a drain's pause is {ratio_text(shares, real['Kill'])} percent "
        "of the time to recompute, which is the kill's."
    )
