"""All the sequences of one request, as one stream of pieces."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from baton.frontend.cluster.capabilities import require_capable
from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.versions import Version
from baton.frontend.dispatch.dispatcher import Dispatcher
from baton.frontend.dispatch.prepare import Rendering, find_target, render_for
from baton.frontend.telemetry.history import Record
from baton.frontend.text.output.deltas import OutputDelta
from baton.frontend.text.preprocess import PreparedChoice
from baton.frontend.text.request import Chat, GenerationRequest
from baton.frontend.text.tokenizer_pool import TokenizerPool
from baton.runtime.telemetry import tracing


async def render_choices(
    catalog: Catalog,
    lanes: TokenizerPool,
    name: str | None,
    ask: GenerationRequest,
    record: Record,
    commit: bool = True,
) -> Rendering[list[PreparedChoice]]:
    """Without `commit`, it has no effect on which version later requests get."""

    async def render(version: Version) -> list[PreparedChoice]:
        with tracing.span("tokenize"):
            jobs = await lanes.prepare_choices(version.codec, version.card, ask, record.id)
        require_capable(version, jobs[0].request)
        return jobs

    has_ids = any(not isinstance(prompt, Chat | str) for prompt in ask.prompts)
    has_ids = has_ids or bool(ask.logit_bias or ask.stop_token_ids)
    target = await find_target(catalog, name, "generate", record, has_ids)
    return await render_for(target, render, ask, commit)


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


class Generation:
    """Nothing runs until `pieces` is read, and closing that cancels the rest."""

    def __init__(
        self, dispatcher: Dispatcher, rendering: Rendering[list[PreparedChoice]], record: Record
    ) -> None:
        self.id, self.model, jobs = record.id, record.model, rendering.rendered
        self._dispatcher, self._rendering = dispatcher, rendering
        self._records = [record]
        self._records += (replace(record, id=j.request.id, handovers=[]) for j in jobs[1:])
        self.shortcut: Callable[[OutputDelta], bool] | None = None  # As `Dispatcher.run` takes it.
        if len(jobs) == 1:
            self.pieces = dispatcher.run(rendering, 0, record, lambda: None, self._offer)
        else:
            self.pieces = self._merge()

    @property
    def version(self) -> str:
        """It can change until the first piece, and `jobs` with it."""
        return self._rendering.version.id

    @property
    def jobs(self) -> Sequence[PreparedChoice]:
        return self._rendering.rendered

    def usage(self) -> Usage:
        """A prompt counts once. What one of its choices computed is no cache hit for the others."""
        prompts: list[tuple[int, int]] = []
        for job, record in zip(self.jobs, self._records, strict=True):
            cached = record.prompt.cached_tokens
            if job.request.sampling.choice:
                cached = min(cached, prompts.pop()[1])
            prompts.append((len(job.request.prompt), cached))
        generated = sum(record.generated_tokens for record in self._records)
        return Usage(sum(p for p, _ in prompts), sum(c for _, c in prompts), generated)

    def _offer(self, piece: OutputDelta) -> bool:
        return self.shortcut is not None and not piece.finish_reason and self.shortcut(piece)

    async def _merge(self) -> AsyncGenerator[OutputDelta]:
        """It is its tasks' parent. A task group cannot be, since it may not span a `yield`."""
        queue, admitted = asyncio.Queue[OutputDelta | Exception](), asyncio.Event()

        async def relay(index: int, record: Record) -> None:
            if index:  # The first is admitted or refused for all of them.
                await admitted.wait()
            on_admitted = None if index else admitted.set
            pieces = self._dispatcher.run(self._rendering, index, record, on_admitted)
            try:
                async with aclosing(pieces):
                    async for piece in pieces:
                        piece.index = index
                        queue.put_nowait(piece)
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(relay(*pair)) for pair in enumerate(self._records)]
        try:
            num_left = len(tasks)
            while num_left:
                if isinstance(piece := await queue.get(), Exception):
                    raise piece
                num_left -= piece.finish_reason is not None
                yield piece
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
