"""The cases that drive a `BuiltinEngine` directly, as a worker's services do."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
import uvloop

from baton.cli.main import GC_THRESHOLD
from baton.engine.loading.backends import find_decoder
from baton.engine.loading.choice import NativeDecoder
from baton.engine.loading.devices import keeps_fp8, max_seqs, step_tokens, usable_gpus
from baton.engine.loading.loader import LoadedEngine, load_engine
from baton.runtime.requests import Request, Sampling
from baton.runtime.settings.commands import EngineSettings
from baton.runtime.tasks import in_background
from on_gpu.kernel_times import KernelTimes
from on_gpu.limits import Ceilings, Work
from on_gpu.models import Model, Sizes
from on_gpu.report import Report, verdict
from on_gpu.traffic import TOP_P, Traffic

_BANDWIDTH_TARGET, _PREFILL_TARGET, _STEP_TARGET_MS = 0.75, 0.6, 25
_PENALIZED = replace(
    TOP_P, sampling=Sampling(top_p=0.9, frequency_penalty=0.2, repetition_penalty=1.1)
)
_REPEATING = replace(TOP_P, logit_bias={7: 100.0})  # Speculation at its best.

# It is given its name, and a profile to record in place of its figures.
Case = Callable[[str, KernelTimes | None], Awaitable[None]]


def measure_engine(folder: str, model: Model, sizes: Sizes, report: Report, profiles: bool) -> None:
    ceilings = Ceilings.measure(sizes)
    torch.cuda.empty_cache()
    text = f"{ceilings.bytes_per_s / 1e9:,.0f} GB/s, {ceilings.flops_per_s / 1e12:,.0f} TFLOP/s"
    report.note("ceilings", text, **asdict(ceilings))
    quantization = model.quantization or "none"
    settings = EngineSettings(model=folder, load_format="dummy", quantization=quantization)
    loaded = _start(settings, report)
    *_, decoder = find_decoder(settings)
    assert isinstance(decoder, NativeDecoder)
    has_fp8 = keeps_fp8(settings, next(iter(usable_gpus(settings)), None))
    program = decoder.architecture.dummy_program("bfloat16", has_fp8)
    work = Work(program, decoder.layout, model.quantization)
    bench = _Bench(Traffic(loaded.engine, sizes), model, sizes, ceilings, work, report)

    async def run() -> None:
        async with in_background(loaded.engine.run()):
            if profiles:
                _note_timing(loaded, report)
            await bench.run(profiles)
            if profiles:
                report.note("timing model after the cases", str(loaded.engine.timing()))

    gc.set_threshold(GC_THRESHOLD)  # As in a worker.
    gc.freeze()
    uvloop.run(run())


def _start(settings: EngineSettings, report: Report) -> LoadedEngine:
    began_s, times_s = time.perf_counter(), list[float]()
    loaded = load_engine(settings, lambda _: times_s.append(time.perf_counter()))
    ended_s = time.perf_counter()
    text = (
        f"{ended_s - began_s:.1f} s, of which {ended_s - times_s[-1]:.1f} s to calibrate; "
        f"{max_seqs(settings)} sequences, {step_tokens(settings):,} tokens a step, "
        f"and a pool of {loaded.capacity.pool_tokens:,} tokens"
    )
    report.note("start-up", text, seconds=ended_s - began_s)
    if loaded.kernels.warning:
        report.note("warning", loaded.kernels.warning)
    return loaded


def _note_timing(loaded: LoadedEngine, report: Report) -> None:
    timing = loaded.engine.timing()
    lines = (
        f"\n  {tuple(work)}: {ms:.2f} ms, fitted as {timing.step_ms(*work):.2f}"
        for work, ms in loaded.calibration.step_times
    )
    report.note("calibration (tokens, attended, context)", f"{timing}{''.join(lines)}")


@dataclass(frozen=True, slots=True)
class _Bench:
    traffic: Traffic
    model: Model
    sizes: Sizes
    ceilings: Ceilings
    work: Work
    report: Report

    async def run(self, profiles: bool) -> None:
        """Profiles come last, since launches stay slower once the profiler has been attached."""
        cases = self._cases()
        for name, case in cases.items():
            await self._attempt(name, case, None)
        # Backwards, so that new prompts do not evict those of the streams.
        for name in reversed(cases) if profiles else ():
            await self._attempt(f"profile of {name}", cases[name], KernelTimes())

    async def _attempt(self, name: str, case: Case, profile: KernelTimes | None) -> None:
        with self.report.attempt(name):
            async with asyncio.timeout(self.sizes.timeout_s):
                await case(name, profile)

    def _cases(self) -> dict[str, Case]:
        sizes, most, is_main = self.sizes, self.model.streams[-1], self.model.is_main
        at_once, length = 4 * sizes.num_prompts, sizes.prompt
        cases: dict[str, Case] = {
            "1 stream": partial(self._decode, TOP_P, 1),
            f"prompts of {length:,}, one at a time": partial(self._prefill, length, 1),
            f"prompts of {length:,}, {at_once} at once": partial(self._prefill, length, at_once),
        }
        if is_main:
            long = sizes.long_prompt
            cases[f"a prompt of {long:,}"] = partial(self._prefill, long, 1)
        cases["1 stream that repeats a token"] = partial(self._decode, _REPEATING, 1)
        cases |= {f"{n} streams": partial(self._decode, TOP_P, n) for n in self.model.streams}
        if is_main:
            scored = replace(TOP_P, num_logprobs=5)
            cases[f"{most} streams with penalties"] = partial(self._decode, _PENALIZED, most)
            cases[f"{most} streams with 5 logprobs"] = partial(self._decode, scored, most)
        return cases

    async def _prefill(
        self, length: int, at_once: int, name: str, profile: KernelTimes | None
    ) -> None:
        send, is_usual = self.traffic.prefill_s, length == self.sizes.prompt
        if profile:
            count = min(at_once, self.sizes.num_prompts)
            await send(length, count, 1, profile.recording())
            self.report.note(name, f"for {count * length:,} tokens, {profile}")
            return
        if is_usual:
            await send(length, min(at_once, self.sizes.num_prompts), 1, nullcontext())  # A warm-up.
        rounds = self.sizes.num_prompts if is_usual and at_once == 1 else 1
        seconds = await send(length, at_once, rounds, nullcontext())
        rate = self.work.prefill_flops(length) / seconds
        share = rate / self.ceilings.flops_per_s
        text = (
            f"{1e3 * seconds:,.1f} ms a prompt, {length / seconds:,.0f} tokens/s, "
            f"{rate / 1e12:,.0f} TFLOP/s, {share:.1%} of the bf16 rate"
        )
        if self.model.has_targets and is_usual:
            text += verdict(f"{_PREFILL_TARGET:.0%}", share >= _PREFILL_TARGET)
        self.report.note(name, text, prompt_ms=1e3 * seconds, share=share)

    async def _decode(
        self, template: Request, num_streams: int, name: str, profile: KernelTimes | None
    ) -> None:
        sizes, send = self.sizes, partial(self.traffic.decode, template, num_streams)
        if profile:
            await send(sizes.profiled_steps - 1, profile.recording())
            self.report.note(name, f"in about {sizes.profiled_steps} steps, {profile}")
            return
        found = await send(sizes.timed_steps, nullcontext())
        rate = self.work.decode_bytes(num_streams, found.context) / found.step_s
        share, step_ms = rate / self.ceilings.bytes_per_s, 1e3 * found.step_s
        text = (
            f"{step_ms:.2f} ms a step at {found.context:,.0f} tokens of context, "
            f"{num_streams / found.token_s:,.0f} tokens/s, {found.accepted} of {found.proposed} "
            f"proposals accepted, {share:.1%} of memory bandwidth"
        )
        if self.model.has_targets and num_streams == 1 and template is TOP_P:
            text += verdict(f"{_BANDWIDTH_TARGET:.0%}", share >= _BANDWIDTH_TARGET)
        elif self.model.has_targets and num_streams == self.model.streams[-1]:
            text += verdict(f"{_STEP_TARGET_MS} ms", step_ms < _STEP_TARGET_MS)
        self.report.note(name, text, **asdict(found), share=share)
