"""Merging the outputs of a request's choices (`n` for each prompt) into one stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from baton.frontend.dispatch.choice import ChoiceRunner
from baton.frontend.text.output.deltas import OutputDelta
from baton.frontend.text.preprocess import PreparedChoice


class TokenUsage(NamedTuple):
    prompt: int
    cached: int
    generated: int


class Generation:
    """A generation request as a reply sees it.

    `deltas` yields lists of the deltas that are ready. Nothing runs until it is read, and closing
    it cancels the choices that have not finished.
    """

    def __init__(self, runners: Sequence[ChoiceRunner]) -> None:
        first = runners[0]
        self._prepared, self._runners = first.prepared, runners
        self.id, self.model = first.record.id, first.record.model
        self.deltas = first.run(first.choice.request) if len(runners) == 1 else _run_all(runners)

    @property
    def version(self) -> str:
        """The id of the model's version. It can change until the first delta, as can `choices`."""
        return self._prepared.version.id

    @property
    def choices(self) -> Sequence[PreparedChoice]:
        return self._prepared.inputs

    def usage(self) -> TokenUsage:
        """Count each prompt once. Blocks that one choice computed are no cache hit for another."""
        prompts: list[tuple[int, int]] = []
        for runner in self._runners:
            request, num_cached = runner.choice.request, runner.record.prompt.cached_tokens
            if request.sampling.choice:  # A further choice for the same prompt.
                num_cached = min(num_cached, prompts.pop()[1])
            prompts.append((len(request.prompt), num_cached))
        generated = sum(runner.record.generated_tokens for runner in self._runners)
        return TokenUsage(sum(p for p, _ in prompts), sum(c for _, c in prompts), generated)


async def _run_all(runners: Sequence[ChoiceRunner]) -> AsyncGenerator[list[OutputDelta]]:
    queue = asyncio.Queue[list[OutputDelta] | Exception]()

    async def relay(runner: ChoiceRunner) -> None:
        if runner is not runners[0]:  # The router admits or refuses the first on behalf of all.
            await runners[0].admitted.wait()
        try:
            async with aclosing(runner.run(runner.choice.request)) as outputs:
                async for deltas in outputs:
                    queue.put_nowait(deltas)
        except Exception as error:
            queue.put_nowait(error)

    # These are not in a TaskGroup, because a TaskGroup must not stay open across a `yield`.
    tasks = [asyncio.create_task(relay(runner)) for runner in runners]
    try:
        num_running = len(tasks)
        while num_running:
            if isinstance(deltas := await queue.get(), Exception):
                raise deltas
            num_running -= deltas[-1].finish_reason is not None
            yield deltas
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
