"""In-process workers in front of external engines (vLLM and llama.cpp servers)."""

from contextlib import AsyncExitStack, asynccontextmanager

from baton.runtime.settings.commands import KvWorkerSettings
from baton.wiring.worker import prepare_worker
from support.in_process import running_frontend, workers_in_state


def running_adapter(engine, server, model, folder, role="decode", **settings):
    own = {"engine": engine, "engine_url": server.url, "model": str(model), "discovery_dir": folder}
    return prepare_worker(KvWorkerSettings(**own | settings), role)


@asynccontextmanager
async def external_cluster(
    engine, model, folder, decode, prefill=(), workers=None, **frontend_settings
):
    """Yields an HTTP client of a frontend, followed by one worker for each server."""
    async with AsyncExitStack() as stack:
        adapters = [
            await stack.enter_async_context(
                running_adapter(engine, server, model, folder, role, **workers or {})
            )
            for role, servers in (("decode", decode), ("prefill", prefill))
            for server in servers
        ]
        http = await stack.enter_async_context(running_frontend(folder, **frontend_settings))
        await workers_in_state(http, "ready", len(adapters))
        yield http, *adapters


async def latest(http):
    """The frontend's record of its latest request, if there is one."""
    return next(iter((await http.get("/admin/requests?limit=1")).json()["requests"]), None)


async def has_generated(http, num_tokens):
    record = await latest(http)
    return record and record["tokens"]["generated"] >= num_tokens and record
