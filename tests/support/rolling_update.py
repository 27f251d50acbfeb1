"""Replaces a model's workers one by one, while clients keep sending requests."""

import asyncio
import itertools
from collections import Counter
from contextlib import AsyncExitStack

from support.waiting import until
from support.worker_pool import stream

ROLES = "prefill", "decode", "decode"


class ClientLoad:
    """One looping client for each prompt. Half of the clients stream."""

    def __init__(self, http, prompts, **fields):
        self._http, self._prompts, self._fields = http, prompts, fields
        self.replies, self.errors, self.is_over = [], [], False

    async def run(self):
        await asyncio.gather(*map(self._send_repeatedly, itertools.count(), self._prompts))

    def count_by_version(self):
        return Counter(version for version, _, _ in self.replies)

    async def _send_repeatedly(self, number, prompt):
        body = {"prompt": prompt, "ignore_eos": True, "seed": 7} | self._fields
        while not self.is_over:
            if number % 2:
                streamed = await stream(self._http, prompt, **self._fields)
                error, version, text = streamed.error, streamed.version, "".join(streamed.deltas)
            else:
                reply = (await self._http.post("/v1/completions", json=body)).json()
                error, version = reply.get("error"), reply.get("system_fingerprint")
                text = None if error else reply["choices"][0]["text"]
            if error:
                self.errors.append(error)
            else:
                self.replies.append((version, prompt, text))


async def replace_workers(http, load, models, start, patience_s=60):
    """Each model in turn takes the place of the one before it. Returns their versions.

    `start(model, role)` is awaited for a new worker's id.
    """

    async def workers():
        return {w["id"]: w for w in (await http.get("/admin/cluster")).json()["workers"]}

    async def add(model, role):
        id_ = await start(model, role)

        async def is_ready():
            return (await workers()).get(id_, {}).get("state") == "ready"

        await until(is_ready, patience_s)
        return id_

    async def remove(id_):
        async def has_gone():
            return id_ not in await workers()

        (await http.post(f"/admin/workers/{id_}/drain")).raise_for_status()
        await until(has_gone, patience_s)

    async def note_version():
        (version,) = {worker["version"] for worker in (await workers()).values()}
        versions.append(version)
        enough = load.count_by_version()[version] + 8
        await until(lambda: load.errors or load.count_by_version()[version] >= enough, patience_s)

    versions, current = [], [await add(models[0], role) for role in ROLES]
    async with AsyncExitStack() as stack:
        stack.push_async_callback(asyncio.wait_for, asyncio.create_task(load.run()), patience_s)
        stack.callback(setattr, load, "is_over", True)
        await note_version()
        for model in models[1:]:
            for place, role in enumerate(ROLES):
                old, current[place] = current[place], await add(model, role)
                await remove(old)
            await note_version()
    return versions
