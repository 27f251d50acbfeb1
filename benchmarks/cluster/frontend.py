"""The cost of the frontend and its router with four mock workers, against NVIDIA Dynamo's.

Both run in a network namespace that has only loopback, which needs `unshare`, `setpriv` and `ip`.
Dynamo has its defaults and KV routing, and its mock is scaled to the step time of ours. Each round
sends both the same 128 pieces of prose, of 1,000 tokens each, on 64 streams, for 256 output tokens.
CPU time is that of the frontend's whole process. Time to first token is the median of 40 requests a
round, sent one after another on new connections.

The table of streams has replies of 176 tokens, and steps five times as slow so that the machine
keeps up.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

import uvloop
from harness.dynamo import running_dynamo
from harness.isolation import isolated
from harness.mock_cluster import (
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    STREAMS,
    Frontend,
    Run,
    model_folder,
    prose_texts,
    random_texts,
    running_baton,
)
from harness.rounds import table

_INSTANT = 1e6
_FIRST_TOKENS = 40  # Requests in a round, one after another.
_POOL_FILLING_REQUESTS = 300
_FEW, _MANY = 100, 1000
_SHORT_PROMPT_TOKENS, _SHORT_OUTPUT_TOKENS = 16, 176  # So that a thousand fit in the pools.
_SLOW = 0.2  # So that the machine keeps up with a thousand. Falling behind makes tokens cheaper.

_seeds = count()


def tables(dynamo_python: Path | None, rounds: int) -> dict[str, str]:
    model_folder()
    return isolated(_tables, dynamo_python and str(dynamo_python.absolute()), rounds)


def _tables(dynamo_python: str | None, rounds: int) -> dict[str, str]:
    rows = [*_paced_rows(dynamo_python, rounds), *_first_token_rows(dynamo_python, rounds)]
    names = ["Baton", "Dynamo", "Ratio"] if dynamo_python else ["Baton"]
    return {"frontend": table(["", *names], rows), "streams": _streams_table(rounds)}


def _paced_rows(dynamo_python: str | None, rounds: int) -> list[list[str]]:
    def load(frontends: Sequence[Frontend], rounds: int) -> list[list[Run]]:
        return _alternate(frontends, _new_texts(rounds, 2 * STREAMS), OUTPUT_TOKENS, STREAMS)

    with ExitStack() as stack:
        sides = [stack.enter_context(running_baton(speedup=1))]
        (warm_up,) = load(sides, 3)
        if dynamo_python:
            # The two mocks model different GPUs, so Dynamo's is scaled to the step that ours takes.
            with running_dynamo(dynamo_python, speedup=1) as trial:
                ((theirs,),) = load([trial], 1)
            step_ms = min(run.step_ms for run in warm_up)  # An error then favours Dynamo.
            scaled = running_dynamo(dynamo_python, speedup=theirs.step_ms / step_ms)
            sides.append(stack.enter_context(scaled))
            load(sides[1:], 1)
        runs = load(sides, rounds)
        return [
            _row("CPU per token, µs", _medians(runs, lambda run: run.cpu_us_per_token)),
            _row("Resident memory after the load, MB", [s.resident_mb() for s in sides], digits=0),
            _row("Step time, ms", _medians(runs, lambda run: run.step_ms)),
            _row("Events per token", _medians(runs, lambda run: run.events_per_token), digits=2),
        ]


def _first_token_rows(dynamo_python: str | None, rounds: int) -> list[list[str]]:
    with ExitStack() as stack:
        budget = "--max-num-batched-tokens=8192"  # As Dynamo's, so that a prompt is one step.
        sides = [stack.enter_context(running_baton(_INSTANT, budget))]
        if dynamo_python:
            sides.append(stack.enter_context(running_dynamo(dynamo_python, _INSTANT)))
        # Our mock has a real pool, and the kernel takes 30 ms to map a prompt's part of it.
        _alternate(sides, _new_texts(1, _POOL_FILLING_REQUESTS), 2, streams=8)
        runs = _alternate(sides, _new_texts(rounds, _FIRST_TOKENS), 2, streams=1)
        first_token_ms = _medians(runs, lambda run: run.first_token_ms)
        return [_row("Time to first token with instant workers, ms", first_token_ms)]


def _streams_table(rounds: int) -> str:
    # The router need not split them evenly.
    pool_tokens = _MANY // 3 * (_SHORT_PROMPT_TOKENS + _SHORT_OUTPUT_TOKENS)
    flags = f"--max-num-seqs={_MANY}", f"--kv-cache-tokens={pool_tokens}"
    with running_baton(_SLOW, *flags) as frontend:

        def load(streams: int) -> Run:
            texts = random_texts(streams, _SHORT_PROMPT_TOKENS, next(_seeds))
            return uvloop.run(frontend.run(texts, _SHORT_OUTPUT_TOKENS, streams))

        load(_MANY)
        pairs = [(load(_MANY), load(_FEW)) for _ in range(min(rounds, 2))]
    runs = list(zip(*pairs, strict=True))
    rows = [
        _row("CPU per token, µs", _medians(runs, lambda run: run.cpu_us_per_token)),
        _row("Step time, ms", _medians(runs, lambda run: run.step_ms)),
        _row("Streams open at once", _medians(runs, lambda run: run.most_open), digits=0),
    ]
    return table(["", f"{_MANY:,} streams", f"{_FEW} streams", "Ratio"], rows)


def _new_texts(rounds: int, num_texts: int) -> list[list[str]]:
    return [prose_texts(num_texts, PROMPT_TOKENS, next(_seeds)) for _ in range(rounds)]


def _alternate(
    sides: Sequence[Frontend], rounds: Sequence[Sequence[str]], output_tokens: int, streams: int
) -> list[list[Run]]:
    """Each side's runs. A round gives all the same prompts, and they take turns to go first."""
    runs: dict[Frontend, list[Run]] = {side: [] for side in sides}
    for number, texts in enumerate(rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            runs[side].append(uvloop.run(side.run(texts, output_tokens, streams)))
    return list(runs.values())


def _medians(sides: Iterable[Iterable[Run]], figure: Callable[[Run], float]) -> list[float]:
    return [median(map(figure, runs)) for runs in sides]


def _row(name: str, figures: Sequence[float], digits: int = 1) -> list[str]:
    ratios = [f"{figures[0] / other:.2f}" for other in figures[1:]]
    return [name, *(f"{each:,.{digits}f}" for each in figures), *ratios]
