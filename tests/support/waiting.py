"""Polls a condition until it is true, and returns its value. Tests use this in place of sleeps."""

import asyncio
import inspect
import time

PATIENCE_S = 60


def _pauses_s(patience_s, condition):
    """The pauses grow, because polling takes CPU time from the work that is being waited for."""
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
    """The async form of `wait_for`. `condition` may return an awaitable."""
    for pause_s in _pauses_s(patience_s, condition):
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            break
        await asyncio.sleep(pause_s)
    return result
