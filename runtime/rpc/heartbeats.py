"""Detects a frozen peer on a gRPC stream, by the absence of its heartbeats."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from baton.runtime.errors import BatonError
from baton.runtime.rpc.client import rpc_errors_as

HEARTBEAT_S = 0.5  # A stream with nothing to send sends an empty message this often.
SILENCE_S = 2.5  # A peer that sends nothing for this long is treated as frozen.

# The end of `SILENCE_S` is counted in short timers. If this process is itself paused or overloaded,
# each of them fires late, which leaves time to read what the peer has sent meanwhile.
_FINAL_TICKS, _TICK_S = 20, 0.05


@asynccontextmanager
async def silence_timeout(error_type: type[BatonError]) -> AsyncIterator[Callable[[], None]]:
    """Raises `error_type` if a call in the block fails, or its peer is silent for `SILENCE_S`.

    Call the yielded function for each message received, to restart the timeout. That is cheaper
    than entering the block again for each message.
    """
    loop, deadline = asyncio.get_running_loop(), asyncio.timeout(None)
    heard_s = loop.time()
    timer: asyncio.TimerHandle

    def heard() -> None:
        nonlocal heard_s
        heard_s = loop.time()

    def check(ticks_left: int = _FINAL_TICKS) -> None:
        nonlocal timer
        if (left_s := heard_s + SILENCE_S - _FINAL_TICKS * _TICK_S - loop.time()) > 0:
            timer = loop.call_later(left_s, check)
        elif ticks_left:
            timer = loop.call_later(_TICK_S, check, ticks_left - 1)
        else:
            deadline.reschedule(0)

    check()
    try:
        async with deadline:
            with rpc_errors_as(error_type):
                yield heard
    except TimeoutError:
        raise error_type(f"it was silent for {SILENCE_S:g} s") from None
    finally:
        timer.cancel()
