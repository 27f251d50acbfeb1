"""A local cluster, as an operator sees and upsets it."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
from mock_cluster import MODEL
from servers import BATON, Server, running

from baton.planner.bench.load import BenchServer

Json = dict[str, Any]


@contextmanager
def running_cluster(*flags: str) -> Iterator[Server]:
    with running([BATON, "serve", MODEL, *flags], "curl") as server:
        yield server


@dataclass(frozen=True, slots=True)
class Operator:
    http: httpx.AsyncClient
    target: BenchServer

    async def get(self, path: str) -> Json:
        return dict((await self.http.get(path)).raise_for_status().json())

    async def workers(self, state: str = "ready") -> list[Json]:
        return [each for each in (await self.get("cluster"))["workers"] if each["state"] == state]

    async def wait_until(self, condition: Callable[[list[Json]], object]) -> None:
        """`condition` is given the workers that are ready."""
        async with asyncio.timeout(300):
            while not condition(await self.workers()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def await_rest(self, num_workers: int) -> None:
        def is_idle(worker: Json) -> bool:
            return not (worker["running"] or worker["waiting"] or worker["blocks"]["in_use"])

        await self.wait_until(lambda workers: sum(map(is_idle, workers)) == num_workers)

    async def strike(self, worker: Json, blow: str) -> None:
        """`blow` is "drain", or a signal's name."""
        if blow == "drain":
            (await self.http.post(f"workers/{worker['id']}/drain")).raise_for_status()
        else:
            os.kill(worker["pid"], signal.Signals[blow])

    async def set_policy(self, **changes: object) -> None:
        (await self.http.patch("router", json=changes)).raise_for_status()


@asynccontextmanager
async def operating(server: Server) -> AsyncIterator[Operator]:
    async with httpx.AsyncClient(base_url=f"{server.url}/admin/", trust_env=False) as http:
        yield Operator(http, BenchServer(server.url, MODEL))
