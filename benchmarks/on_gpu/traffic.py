"""Sends prompts and streams to an engine in this process, and times them."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from baton.engine.builtin import BuiltinEngine
from baton.runtime.requests import Output, Request, Sampling
from on_gpu.models import Sizes

Observer = AbstractContextManager[object]  # It is entered for the part that is measured.
TOP_P = Request("", (), Sampling(top_p=0.9), 1)


@dataclass(slots=True)
class Stream:
    """A reply's totals so far."""

    num_tokens: int = 0
    proposed: int = 0
    accepted: int = 0
    latest_s: float = 0.0

    @property
    def num_steps(self) -> int:
        return self.num_tokens - self.accepted


@dataclass(frozen=True, slots=True)
class Decoding:
    step_s: float
    token_s: float
    context: float  # Of the mean stream in the mean step.
    proposed: int
    accepted: int


class Traffic:
    def __init__(self, engine: BuiltinEngine, sizes: Sizes) -> None:
        self._engine, self._sizes = engine, sizes
        self._rng, self._numbers = np.random.default_rng(0), count()
        # They differ from each other, but all cases use them, so each is computed only once.
        self._stream_prompts: list[list[int]] = []

    async def prefill_s(self, length: int, at_once: int, rounds: int, observer: Observer) -> float:
        """The time for each of these prompts, of which none is cached."""
        batches = [[self._prompt(length) for _ in range(at_once)] for _ in range(rounds)]
        with observer:
            began_s = time.perf_counter()
            for prompts in batches:
                async with asyncio.TaskGroup() as group:
                    for prompt in prompts:
                        group.create_task(self._generate(TOP_P, prompt, 1, lambda _: None))
            return (time.perf_counter() - began_s) / (at_once * rounds)

    async def decode(
        self, template: Request, num_streams: int, num_steps: int, observer: Observer
    ) -> Decoding:
        """Times steps in which every stream is running, and no prompt is."""
        length, untimed_steps = self._sizes.stream_prompt, self._sizes.untimed_steps
        while len(self._stream_prompts) < num_streams:
            self._stream_prompts.append(self._prompt(length))
        streams, changed = [Stream() for _ in range(num_streams)], asyncio.Event()

        async def run(stream: Stream, prompt: Sequence[int]) -> None:
            def emit(output: Output) -> None:
                stream.num_tokens += len(output.tokens)
                stream.proposed += output.proposed
                stream.accepted += output.accepted
                if stream is streams[-1]:
                    stream.latest_s = time.perf_counter()
                    changed.set()

            room = min(self._engine.card.max_model_len - length, 4 * length + 400)
            await self._generate(template, prompt, room, emit)
            raise RuntimeError(f"a reply ended early: {num_streams} streams do not run at once")

        async def until(is_reached: Callable[[], bool]) -> list[Stream]:
            while not is_reached():
                changed.clear()
                await changed.wait()
            return [replace(stream) for stream in streams]

        async with asyncio.TaskGroup() as group:
            pairs = zip(streams, self._stream_prompts, strict=False)
            tasks = [group.create_task(run(*pair)) for pair in pairs]
            await until(lambda: min(stream.num_steps for stream in streams) >= untimed_steps)
            with observer:
                first_step = streams[-1].num_steps + 1
                before = await until(lambda: streams[-1].num_steps >= first_step)
                after = await until(lambda: streams[-1].num_steps >= first_step + num_steps)
            for task in tasks:
                task.cancel()
        first, last = before[-1], after[-1]
        elapsed_s = last.latest_s - first.latest_s
        return Decoding(
            elapsed_s / (last.num_steps - first.num_steps),
            elapsed_s / (last.num_tokens - first.num_tokens),
            length + sum(stream.num_tokens for stream in before + after) / (2 * num_streams),
            sum(stream.proposed for stream in after) - sum(stream.proposed for stream in before),
            sum(stream.accepted for stream in after) - sum(stream.accepted for stream in before),
        )

    def _prompt(self, length: int) -> list[int]:
        tokens: list[int] = self._rng.integers(self._engine.card.vocab_size, size=length).tolist()
        return tokens

    async def _generate(
        self,
        template: Request,
        prompt: Sequence[int],
        max_tokens: int,
        emit: Callable[[Output], None],
    ) -> None:
        number = next(self._numbers)
        sampling = replace(template.sampling, seed=number)
        request = replace(
            template, id=str(number), prompt=prompt, sampling=sampling, max_tokens=max_tokens
        )
        await self._engine.generate(request, emit)
