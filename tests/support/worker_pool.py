"""An in-process cluster whose workers a test can pause after any step, or kill."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from support.in_process import at_rest, hold_step, is_idle, running_frontend, running_worker
from support.waiting import until


class ControlledWorker:
    """A worker that runs in a task of its own. Like a worker process, it exits once drained."""

    def __init__(self, model, role, folder, settings):
        self._serving = running_worker(model, role, folder, **settings)
        self._steps_left, self._may_step = None, threading.Event()
        self.hangs = False  # Whether the worker takes a blocked step for a hang.
        self.num_computed = 0  # Rejected proposals do not count.
        self.speculates_when_limited = False  # Otherwise a limit on steps is one on tokens too.

    async def __aenter__(self):
        started = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run(started))
        await asyncio.wait([started, self.task], return_when=asyncio.FIRST_COMPLETED)
        self.worker = started.result() if started.done() else self.task.result()
        self.id, self.engine = self.worker.card.id, self.worker.engine
        backend = self.engine.step_thread.backend
        backend.run = partial(self._run_step, backend.run)
        steps = self.engine._steps
        steps._with_proposals = partial(self._with_proposals, steps._with_proposals)
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def kill(self):
        self.task.cancel()
        await asyncio.wait([self.task])
        self.allow_steps(None)

    def allow_steps(self, num_steps):
        """Blocks the engine's step thread after this many more steps. None removes the limit."""
        self._steps_left = num_steps
        self._may_step.set()

    async def _with_proposals(self, add_proposals, step):
        may_speculate = self._steps_left is None or self.speculates_when_limited
        return await add_proposals(step) if may_speculate else step

    def _run_step(self, run, step):
        while self._steps_left == 0:
            self._may_step.clear()
            if self._steps_left == 0:
                hold_step(self.engine, self._may_step, self.hangs)
        if self._steps_left:
            self._steps_left -= 1
        num_proposed = sum(len(inputs.proposals) for inputs in step.sampling_inputs)
        self.num_computed += step.work().num_tokens - num_proposed
        sampled = run(step)
        self.num_computed += sum(len(tokens) - 1 for tokens in sampled)
        return sampled

    async def _run(self, started):
        async with self._serving as worker:
            started.set_result(worker)
            await worker.drain.ended.wait()


class WorkerPool(AsyncExitStack):
    def __init__(self, model, folder, settings):
        super().__init__()
        self._model, self._folder, self._settings = model, folder, settings
        self.workers, self.http, self._polling = {}, None, asyncio.Lock()

    async def add(self, role="decode", steps=None, model=None, hangs=False, **settings):
        """Starts a worker, and waits until the frontend lists it as ready."""
        controlled = ControlledWorker(
            model or self._model, role, self._folder, self._settings | settings
        )
        await self.enter_async_context(controlled)
        controlled.hangs = hangs
        controlled.allow_steps(steps)
        self.workers[controlled.id] = controlled
        await self.await_state(controlled, "ready")
        return controlled

    async def await_state(self, controlled, state):
        async def has_it():
            workers = (await self.http.get("/admin/cluster")).json()["workers"]
            return (controlled.id, state) in [(each["id"], each["state"]) for each in workers]

        async with self._polling:  # Dozens of concurrent polls would starve the workers.
            await until(has_it)

    async def latest(self, condition=lambda record: True):
        """The frontend's record of its latest request, once that meets the condition."""

        async def found():
            records = (await self.http.get("/admin/requests?limit=1")).json()["requests"]
            return records and condition(records[0]) and records[0]

        return await until(found)

    async def serving_at(self, num_tokens):
        """Waits until a running reply has this many tokens, and returns its decode worker."""

        def has_them(record):  # Until it is tokenized, the latest record is an earlier request's.
            return record["outcome"] == "running" and record["tokens"]["generated"] >= num_tokens

        record = await self.latest(has_them)
        return self.workers[record["decode_worker"]]

    async def at_rest(self):
        await at_rest(*(each for each in self.workers.values() if not each.task.done()))
        await until(lambda: is_idle(self.http))


@asynccontextmanager
async def running_pool(model, folder, workers=None, **frontend_settings):
    """Yields a `WorkerPool` with only a frontend. `workers` has the workers' default settings."""
    async with WorkerPool(model, folder, workers or {}) as pool:
        pool.http = await pool.enter_async_context(running_frontend(folder, **frontend_settings))
        yield pool


@dataclass
class Streamed:
    deltas: list[str]
    finish_reason: str | None
    usage: dict | None
    error: str | None
    version: str | None = None

    @property
    def answer(self):
        return "".join(self.deltas), self.finish_reason, self.usage, self.error


async def stream(http, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 40, "ignore_eos": True, "seed": 7} | fields
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    response = await http.post("/v1/completions", json=body)
    if response.status_code != 200:
        return Streamed([], None, None, response.json()["error"]["message"])
    events = [json.loads(line[6:]) for line in response.text.split("\n") if line[:7] == "data: {"]
    choices = [choice for event in events for choice in event.get("choices", ())]
    return Streamed(
        [choice["text"] for choice in choices],
        choices[-1]["finish_reason"] if choices else None,
        events[-1].get("usage"),
        events[-1].get("error", {}).get("message"),
        events[0].get("system_fingerprint"),
    )


async def alone(model, folder, prompt, workers=None, **fields):
    """The reference stream for a prompt, from a single new worker with no faults."""
    async with running_pool(model, folder / "alone", workers) as pool:
        await pool.add()
        streamed = await stream(pool.http, prompt, **fields)
    assert streamed.error is None
    return streamed
