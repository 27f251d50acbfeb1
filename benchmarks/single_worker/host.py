"""How long a GPU waits for the host in each step, measured on a null device.

The engine, the n-gram speculator, the load reports and the encoding of outputs are real, as are the
block tables and the sampling table. Every sequence has top-p and all three penalties. The prompts
share all but their last block, which shortens the prefill and changes nothing in a later step.
"""

import asyncio
import gc
import time
from dataclasses import replace
from functools import partial
from random import Random
from statistics import median
from typing import Any, NamedTuple

import uvloop
from harness.null_device import NullModel
from harness.rounds import alternate, table

from baton.cli.main import GC_THRESHOLD
from baton.engine.builtin import BuiltinEngine
from baton.engine.calibration import calibration_steps
from baton.engine.loading.speculation import make_speculator
from baton.engine.model_backend import ModelBackend
from baton.engine.ranks.rank_group import RankGroup
from baton.kernels.layout import KvLayer, KvLayout, KvMemory
from baton.runtime.cards import Fingerprint, ModelCard
from baton.runtime.requests import Output, Request, Sampling
from baton.runtime.rpc.wire import output_to_wire
from baton.runtime.settings.commands import EngineSettings
from baton.runtime.tasks import in_background
from baton.runtime.timing import H100_8B
from baton.worker.reporting import Reporter

_WARM_STEPS, _STEPS, _STEP_TOKENS, _NUM_BLOCKS = 20, 100, 8192, 32_768
_SAMPLING = Sampling(
    temperature=0.8, top_p=0.9, presence_penalty=0.5, frequency_penalty=0.5, repetition_penalty=1.1
)
_LAYOUT, _VOCAB_SIZE = KvLayout((KvLayer(8, 128),) * 32, 16, "bfloat16"), 128_256


class Case(NamedTuple):
    num_seqs: int
    context: int
    step_ms: float


class Costs(NamedTuple):
    idle_ms: float
    cpu_ms: float


_CASES = Case(1, 1000, 6), Case(256, 1000, 21), Case(256, 32_000, 21)


def gaps(rounds: int) -> str:
    gc.set_threshold(GC_THRESHOLD)  # This and the next are as in a worker.
    gc.freeze()
    rows = []
    for case in _CASES:
        runs = {each: partial(measure, case, each) for each in (True, False)}
        overlapped, plain = alternate(runs, rounds).values()
        idle_ms, cpu_ms = map(median, zip(*overlapped, strict=True))
        figures = idle_ms, median(each.idle_ms for each in plain), cpu_ms
        name = f"{case.num_seqs} at {case.context:,} tokens, {case.step_ms} ms a step"
        rows.append([name, *(f"{each:.2f}" for each in figures)])
    return table(["Sequences", "Device idle (ms)", "Without overlap", "Host CPU (ms)"], rows)


def measure(case: Case, overlaps: bool) -> Costs:
    """Means for a step."""
    model, ranks = (
        NullModel(case.step_ms, case.num_seqs, _VOCAB_SIZE),
        RankGroup(_LAYOUT, _NUM_BLOCKS),
    )
    backend = ModelBackend(model, KvMemory(_LAYOUT, 1), ranks, _VOCAB_SIZE, runs_ahead=overlaps)
    fingerprint = Fingerprint("null", "bfloat16", "rope", _LAYOUT.dtype, _LAYOUT.block_size)
    card = ModelCard(("null",), "null", 2 * case.context, _VOCAB_SIZE, fingerprint, "", "")
    no_grammars: Any = None
    works = [step.work() for step in calibration_steps(backend.memory)]
    engine = BuiltinEngine(
        backend,
        card,
        no_grammars,
        case.num_seqs,
        _STEP_TOKENS,
        speculator=make_speculator(EngineSettings(), None),
        step_times=[(work, H100_8B.timing.step_ms(*work)) for work in works],
    )
    return uvloop.run(_serve(engine, model, case))


async def _serve(engine: BuiltinEngine, model: NullModel, case: Case) -> Costs:
    rng, ids, max_tokens = Random(0), range(_VOCAB_SIZE), 3 * _WARM_STEPS + _STEPS
    shared = rng.choices(ids, k=case.context - 16)
    requests = [
        Request(str(n), shared + rng.choices(ids, k=16), replace(_SAMPLING, seed=n), max_tokens)
        for n in range(case.num_seqs)
    ]
    totals = list[Costs]()

    def emit(output: Output) -> None:
        output_to_wire(output)
        if output.request_id == requests[-1].id:
            totals.append(Costs(model.stream.idle_ms, 1000 * time.process_time()))

    reporter = Reporter(engine, tiers=(), sends_kv_events=True)
    async with in_background(engine.run()), in_background(reporter.run()):
        await asyncio.gather(*(engine.generate(request, emit) for request in requests))
    pairs = zip(totals[_WARM_STEPS], totals[_WARM_STEPS + _STEPS], strict=True)
    return Costs(*((last - first) / _STEPS for first, last in pairs))
