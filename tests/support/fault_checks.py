"""The two checks after an injected fault: the reply is unchanged, and no resource has leaked."""

import asyncio
import tempfile
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

from support.in_process import at_rest, complete, random_prompt, running_cluster
from support.waiting import until


async def undisturbed_texts(model, prompts, **fields):
    """The reference reply to each prompt, from a single new worker with no faults."""
    with tempfile.TemporaryDirectory() as folder:
        async with running_cluster(model, Path(folder), "decode") as (http, _):
            return [text_of((await complete(http, prompt, **fields))[0]) for prompt in prompts]


def text_of(reply):
    return reply["choices"][0]["text"]


@asynccontextmanager
async def assert_no_leaks(http, *workers):
    """Checks on exit that no KV block, task or routed request remains. `http` may be None."""

    async def router_is_idle():
        plan = await http.post("/admin/route", json={"prompt": random_prompt(40, seed=-1)})
        candidates = plan.json()["candidates"]
        return not any(each["requests"] or each["queued_tokens"] for each in candidates)

    before = _tasks()
    yield
    await at_rest(*workers)
    await until(lambda: not any(worker.engine._handles for worker in workers))
    if http:
        await until(router_is_idle)
    try:
        await until(lambda: not _tasks() - before)
    except AssertionError:
        raise AssertionError(f"tasks are left: {_tasks() - before}") from None


def _tasks():
    """Counts tasks by function name, because a reconnect replaces them with new tasks."""
    others = asyncio.all_tasks() - {asyncio.current_task()}
    return Counter(getattr(task.get_coro(), "__qualname__", "") for task in others)
