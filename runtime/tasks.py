"""Structured concurrency: background tasks that end with the `async with` that started them."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from baton.runtime.errors import BatonError

Job = Coroutine[Any, Any, object]


@asynccontextmanager
async def in_background(*jobs: Job) -> AsyncIterator[None]:
    """Run `jobs` beside the block, and cancel them when it ends.

    If a job fails, the block is cancelled and raises the job's error. It raises an ExceptionGroup
    only if later failures include one that is not a BatonError.
    """
    # Errors are collected here and kept from the TaskGroup, which would lose an outside
    # cancellation that arrives together with an error. The block is interrupted by expiring a
    # timeout, because asyncio.timeout can tell its own cancellation from an outside one.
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
        errors.clear()  # The traceback refers to this frame, and that cycle would leak a request.


def keep_cancellation() -> None:
    """Raises CancelledError again after a library call that may have swallowed it.

    gRPC can raise the call's own error instead, and Python 3.11's `wait_for` can return a result.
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
            job.close()  # A coroutine that never started would warn that it was never awaited.
