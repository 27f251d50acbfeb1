"""Tasks that live exactly as long as a block."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from baton.runtime.errors import BatonError

Job = Coroutine[Any, Any, object]


@asynccontextmanager
async def in_background(*jobs: Job) -> AsyncIterator[None]:
    """Run `jobs` beside the block, and cancel them when it ends.

    If one fails, the block is cancelled and raises that error. It comes out as itself and not in
    a group, unless there are others that were not raised on purpose.
    """
    # No error may reach the task group: it would raise that and forget a cancellation that came
    # from outside at the same moment. A timeout ends the block instead, since it tells them apart.
    errors: list[Exception] = []
    scope, in_block = asyncio.timeout(None), True

    async def watch(job: Job) -> None:
        try:
            await job
        except Exception as error:
            errors.append(error)
            if in_block and not scope.expired():
                scope.reschedule(0)

    async with _closing(jobs), asyncio.TaskGroup() as group:
        tasks = [group.create_task(watch(job)) for job in jobs]
        try:
            async with scope:
                yield
        except Exception as error:
            if not (scope.expired() and isinstance(error, TimeoutError)):
                errors.append(error)
        finally:
            in_block = False
            for task in tasks:
                task.cancel()
    try:
        if not all(isinstance(other, BatonError) for other in errors[1:]):
            raise ExceptionGroup("several tasks failed", errors[:])
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # Or an error and these frames would keep each other, and a request, alive.


def keep_cancellation() -> None:
    """Call after a library that can lose a cancellation.

    gRPC raises a failed call's error in its place, and Python 3.11's `wait_for` a late result.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


async def race(*jobs: Job) -> None:
    """Run `jobs` until one of them ends, then cancel the others."""
    ended = asyncio.Event()

    async def run(job: Job) -> None:
        await job
        ended.set()

    async with _closing(jobs), in_background(*map(run, jobs)):
        await ended.wait()


@asynccontextmanager
async def _closing(jobs: tuple[Job, ...]) -> AsyncIterator[None]:
    try:
        yield
    finally:
        for job in jobs:
            job.close()  # One that was cancelled before it began would warn.
