"""Waiting for conditions."""

import asyncio
import inspect
import time

PATIENCE_S = 60


def wait_for(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false: {inspect.getsource(condition)}"
        time.sleep(0.01)
    return result


async def until(condition, patience_s=PATIENCE_S):
    """`condition` may return an awaitable."""
    deadline = time.monotonic() + patience_s
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, f"still false: {inspect.getsource(condition)}"
        await asyncio.sleep(0.002)
