"""All the sequences of one request, as one stream of pieces."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from baton.frontend.catalog import ServedModel
from baton.frontend.dispatch import Dispatcher
from baton.frontend.history import Record
from baton.frontend.text.jobs import Job
from baton.frontend.text.pieces import Piece


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


class Generation:
    """Nothing runs until `pieces` is read, and closing that cancels the rest."""

    def __init__(
        self, dispatcher: Dispatcher, model: ServedModel, jobs: Sequence[Job], record: Record
    ) -> None:
        self.id, self.model, self.jobs = record.id, record.model, jobs
        self._dispatcher, self._model = dispatcher, model
        self._records = [record]
        self._records += (replace(record, id=j.request.id, handovers=[]) for j in jobs[1:])
        self.shortcut: Callable[[Piece], bool] | None = None  # As `Dispatcher.run` takes it.
        if len(jobs) == 1:
            request, reply = jobs[0].request, jobs[0].reply
            self.pieces = dispatcher.run(model, request, reply, record, lambda: None, self._offer)
        else:
            self.pieces = self._merge()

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

    def _offer(self, piece: Piece) -> bool:
        return self.shortcut is not None and not piece.finish_reason and self.shortcut(piece)

    async def _merge(self) -> AsyncGenerator[Piece]:
        """It is its tasks' parent. A task group cannot be, since it may not span a `yield`."""
        queue, admitted = asyncio.Queue[Piece | Exception](), asyncio.Event()

        async def relay(index: int, job: Job, record: Record) -> None:
            if index:  # The first is admitted or refused for all of them.
                await admitted.wait()
            on_admitted = None if index else admitted.set
            pieces = self._dispatcher.run(self._model, job.request, job.reply, record, on_admitted)
            try:
                async with aclosing(pieces):
                    async for piece in pieces:
                        piece.index = index
                        queue.put_nowait(piece)
            except Exception as error:
                queue.put_nowait(error)

        pairs = enumerate(zip(self.jobs, self._records, strict=True))
        tasks = [asyncio.create_task(relay(index, *pair)) for index, pair in pairs]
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
