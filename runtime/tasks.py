"""Tasks that live exactly as long as a block."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from baton.runtime.errors import BatonError


@asynccontextmanager
async def in_background(*jobs: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `jobs` beside the block, and cancel them when it ends.

    If one fails, the block is cancelled and raises that error. It comes out as itself and not in
    a group, unless there are others that were not raised on purpose.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            yield
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as errors:
        error, *others = errors.exceptions
        if not all(isinstance(other, BatonError) for other in others):
            raise
        raise error from error.__cause__


async def race(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run `jobs` until one of them ends, then cancel the others."""
    ended = asyncio.Event()

    async def run(job: Coroutine[Any, Any, object]) -> None:
        await job
        ended.set()

    try:
        async with in_background(*map(run, jobs)):
            await ended.wait()
    finally:
        for job in jobs:
            job.close()  # One that was cancelled before it began would warn.
