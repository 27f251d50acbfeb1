"""Asks the scheduler for steps, runs them on the step thread, and hands their tokens back."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, NoReturn

from baton.engine.backend import Backend, Sampled, Step
from baton.engine.load_report import SpeculationMeter
from baton.engine.overlap.policy import OverlapPolicy
from baton.engine.pacing import BurstPacer
from baton.engine.scheduler import Scheduler
from baton.engine.speculation.speculator import Speculator
from baton.engine.step_thread import StepThread
from baton.engine.timing_fit import TimingFit, without_freeze
from baton.kernels.cores import CoreShare
from baton.runtime.errors import RankLost, one_line
from baton.runtime.timing import StepWork, now_ms

log = logging.getLogger(__name__)


class _StepInFlight(NamedTuple):
    step: Step
    work: StepWork
    began_ms: float
    predicted_ms: float
    tokens: Awaitable[Sampled]


class StepLoop:
    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        timing_fit: TimingFit,
        cores: CoreShare | None,
        speculator: Speculator | None,
        publish_changes: Callable[[], None],
    ) -> None:
        self.thread = StepThread(backend)
        self.speculator, self.speculation = speculator, SpeculationMeter()
        self._backend, self._scheduler, self._timing_fit = backend, scheduler, timing_fit
        self._publish_changes, self._has_work = publish_changes, asyncio.Event()
        self._cores, self._pacer, self._last_step_ms = cores, BurstPacer(timing_fit.timing), 0.0
        self._overlap = OverlapPolicy()
        self._ended_ms: float | None = None  # Of the last step, unless the loop has since idled.

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> NoReturn:
        in_flight: deque[_StepInFlight] = deque()  # One for each pipeline stage.
        while True:
            if not (in_flight or self._scheduler.has_step_ahead):
                await self._let_batch_fill()
            step = self._scheduler.schedule()
            self._publish_changes()
            if step:
                in_flight.append(await self._start_step(step))
            if in_flight and (not step or len(in_flight) == self._backend.ranks.split.pipeline):
                await self._finish_step(in_flight.popleft())
            elif not step:
                self._ended_ms = None
                self._has_work.clear()
                await self._has_work.wait()

    async def _let_batch_fill(self) -> None:
        """Delay the next step while a burst of prompts needs the cores. See `pacing.py`."""
        while self._cores and (period_ms := self._pacer.step_period_ms(self._scheduler)):
            pause_ms = self._last_step_ms + period_ms - now_ms()
            if pause_ms <= 0 or not self._cores.has_prefilling_neighbour():
                return
            self._publish_changes()
            self._has_work.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_ms / 1000):
                    await self._has_work.wait()

    async def _start_step(self, step: Step) -> _StepInFlight:
        work, timing, following_ms = step.work(), self._timing_fit.timing(), 0.0
        if following := await self._following(step, timing.step_ms(*work)):
            step = replace(step, following=following.chunks)
            following_ms = timing.step_ms(*following.work())
            self._publish_changes()
        elif not step.is_queued and (extended := await self._with_proposals(step)) is not step:
            step, work = extended, extended.work()
        began_ms = self._last_step_ms = now_ms()
        if step.is_queued:  # The device went on to it as soon as the last step ended.
            began_ms = self._ended_ms or began_ms
        if self._cores:
            self._cores.note_step(is_prefill=not step.sampling_inputs)
        predicted_ms = timing.step_ms(*work)
        self._backend.ranks.broadcast_step(step.chunks)
        running = self.thread.run(step, predicted_ms + following_ms)
        return _StepInFlight(step, work, began_ms, predicted_ms, running)

    async def _following(self, step: Step, predicted_ms: float) -> Step | None:
        """The step to queue behind this one. A draft needs the device between steps."""
        scheduler, speculator = self._scheduler, self.speculator
        if not self._backend.runs_ahead or (speculator and speculator.is_blocking):
            return None
        if not self._overlap.may_follow(step, predicted_ms, scheduler.has_rivals_for_slots):
            return None
        replies, budget = scheduler.open_to_proposals() if speculator else ([], 0)
        if speculator and replies:
            timing = self._timing_fit.timing()
            gain_ms = await speculator.expected_gain_ms(replies, budget, timing, step.is_queued)
            if gain_ms > self._overlap.proposals_cost_ms:
                return None
            self.speculation.observe(len(replies), scheduler, speculator.total_blocked_ms)
        return scheduler.schedule_ahead()

    async def _with_proposals(self, step: Step) -> Step:
        if (speculator := self.speculator) and step.sampling_inputs:
            replies, budget = self._scheduler.open_to_proposals()
            if replies:
                found = await speculator.propose(replies, budget, self._timing_fit.timing())
                self.speculation.observe(len(replies), self._scheduler, speculator.total_blocked_ms)
                if found:
                    return self._scheduler.add_proposals(found)
        return step

    async def _finish_step(self, in_flight: _StepInFlight) -> None:
        step, work, began_ms, predicted_ms, running = in_flight
        try:
            tokens = await running
        except RankLost:
            raise
        except Exception as error:
            log.exception("a step of %d tokens failed, so its requests fail too", work.num_tokens)
            self._scheduler.fail(one_line(error))
            self._ended_ms = None
            return
        before_ms, ended_ms = self._ended_ms, now_ms()
        self._ended_ms = ended_ms
        self._scheduler.complete(tokens)
        self._timing_fit.observe_step(work, without_freeze(ended_ms - began_ms, predicted_ms))
        if self._backend.runs_ahead and before_ms is not None:
            period_ms = without_freeze(ended_ms - before_ms, predicted_ms)
            self._overlap.observe(step, period_ms, self._backend.waited_ms, predicted_ms)
