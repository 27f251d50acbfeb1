import asyncio
import gc
import time
import weakref
from contextlib import suppress

import pytest

from baton.runtime.errors import Unavailable
from baton.runtime.rpc import heartbeats
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.tasks import in_background, race


async def fail(after_turns=0, error=Unavailable):
    for _ in range(after_turns):
        await asyncio.sleep(0)
    raise error("gone")


async def forever():
    await asyncio.Future()


async def test_a_failed_job_ends_the_block_with_its_own_error_and_stops_the_others():
    with pytest.raises(Unavailable, match="gone"):
        async with in_background(fail(), forever()):
            await forever()
    assert (asyncio.current_task().cancelling(), len(asyncio.all_tasks())) == (0, 1)


async def test_no_unexpected_error_is_hidden_behind_another():
    with pytest.RaisesGroup(Unavailable, KeyError):
        await race(fail(), fail(error=KeyError))


@pytest.mark.parametrize("turns", range(1, 12))
async def test_a_cancellation_is_not_lost_when_a_job_fails_at_the_same_moment(turns):
    async def retry():
        while True:
            with pytest.raises(Unavailable):
                await race(fail(after_turns=3), forever())

    task = asyncio.create_task(retry())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    assert (await asyncio.wait([task], timeout=5))[0] == {task}


async def test_a_swamped_loop_of_our_own_is_not_taken_for_a_peers_silence(monkeypatch):
    monkeypatch.setattr(heartbeats, "SILENCE_S", 0.03)
    monkeypatch.setattr(heartbeats, "_TICK_S", 0.001)
    async with silence_timeout(Unavailable):
        for _ in range(10):  # Reading one message takes gRPC several turns.
            asyncio.get_running_loop().call_soon(time.sleep, heartbeats.SILENCE_S)
            await asyncio.sleep(0)
    with pytest.raises(Unavailable, match="silent"):
        async with silence_timeout(Unavailable):
            await forever()


async def test_a_failure_leaves_nothing_for_the_collector():
    class Prompt:
        pass

    async def refuse(prompt):
        raise Unavailable("no")

    prompt = Prompt()
    left = weakref.ref(prompt)
    gc.disable()
    try:
        with suppress(Unavailable):
            await race(refuse(prompt), forever())
        del prompt
        await asyncio.sleep(0)
        assert left() is None
    finally:
        gc.enable()
