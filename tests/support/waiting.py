"""Waiting for conditions."""

import asyncio
import inspect
import time

PATIENCE_S = 60


def _pauses_s(patience_s, condition):
    """They grow with the wait, since asking takes processor time from what is awaited."""
    began_s = time.monotonic()
    while (waited_s := time.monotonic() - began_s) < patience_s:
        yield min(0.002 + waited_s / 10, 0.05)
    raise AssertionError(f"still false: {inspect.getsource(condition)}")


def wait_for(condition, patience_s=PATIENCE_S):
    for pause_s in _pauses_s(patience_s, condition):
        if result := condition():
            break
        time.sleep(pause_s)
    return result


async def until(condition, patience_s=PATIENCE_S):
    """`condition` may return an awaitable."""
    for pause_s in _pauses_s(patience_s, condition):
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            break
        await asyncio.sleep(pause_s)
    return result
