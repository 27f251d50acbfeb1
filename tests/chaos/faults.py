"""The kinds of fault. Each returns once the service that it hit is available again."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import asynccontextmanager

from chaos.cluster import NUM_DECODE

MAX_CONCURRENT_FAULTS = 2  # With three decode workers or more, one is always left.


class Faults:
    def __init__(self, cluster, seed):
        self.counts = Counter()
        self._cluster, self._random = cluster, random.Random(seed)
        self._busy, self._upcoming = set(), []

    def next_fault(self):
        """The next fault. Every kind comes once before any comes again."""
        self._upcoming = self._upcoming or self._random.sample(self.KINDS, len(self.KINDS))
        kind = self._upcoming.pop()
        self.counts[kind.__name__] += 1
        return kind(self, random.Random(self._random.random()))

    async def kill(self, rng):
        async with self._worker(rng) as worker:
            await self._replace(worker, lambda _: _signal(worker, signal.SIGKILL))

    async def terminate(self, rng):
        async with self._worker(rng) as worker:
            await self._replace(worker, lambda _: _signal(worker, signal.SIGTERM))

    async def drain(self, rng):
        async with self._worker(rng) as worker:
            await self._replace(worker, lambda id_: self._admin_request("POST", f"{id_}/drain"))

    async def freeze(self, rng):
        async with self._worker(rng) as worker:
            worker.signal(signal.SIGSTOP)
            await _outage(rng)
            worker.signal(signal.SIGCONT)

    async def switch_role(self, rng):
        async with self._exclusive("the roles"):
            workers = self._cluster.workers
            num_decode = sum(worker.arguments[1] == "decode-worker" for worker in workers)
            old, new = ("decode", "prefill") if num_decode > NUM_DECODE else ("prefill", "decode")
            able = [worker for worker in workers if worker.arguments[1] == f"{old}-worker"]
            async with self._worker(rng, able) as worker:
                member = await self._await_ready(worker)
                await self._admin_request("PUT", f"{member['id']}/role", json={"role": new})
                worker.arguments[1] = f"{new}-worker"

    async def isolate_worker(self, rng):
        async with self._worker(rng) as worker:
            with self._cluster.network.isolated(worker.host):
                await _outage(rng)

    async def cut_worker_from_frontend(self, rng):
        async with self._worker(rng) as worker:
            with self._cluster.network.partitioned([worker.host], [self._cluster.frontend.host]):
                await _outage(rng)

    async def cut_worker_from_workers(self, rng):
        async with self._exclusive("the links between workers"), self._worker(rng) as worker:
            others = [other.host for other in self._cluster.workers if other is not worker]
            with self._cluster.network.partitioned([worker.host], others):
                await _outage(rng)

    async def restart_router(self, rng):
        await self._restart(self._cluster.router, rng)

    async def restart_etcd(self, rng):
        await self._restart(self._cluster.etcd, rng)

    async def restart_nats(self, rng):
        await self._restart(self._cluster.nats, rng)

    async def isolate_server(self, rng):
        server = rng.choice([self._cluster.router, self._cluster.etcd, self._cluster.nats])
        async with self._exclusive(server):
            with self._cluster.network.isolated(server.host):
                await _outage(rng)

    KINDS = (
        *(kill, kill, freeze, terminate, drain, switch_role),
        *(isolate_worker, cut_worker_from_frontend, cut_worker_from_workers),
        *(restart_router, restart_etcd, restart_nats, isolate_server),
    )

    async def _restart(self, server, rng):
        async with self._exclusive(server):
            server.may_start.clear()
            server.signal(signal.SIGKILL)
            await _outage(rng)
            server.may_start.set()

    async def _replace(self, worker, stop):
        old = (await self._await_ready(worker))["id"]
        await stop(old)

        async def is_new():
            member = await self._cluster.member(worker)
            return member and member["id"] != old

        await self._cluster.wait(is_new)

    async def _admin_request(self, method, path, **body):
        (
            await self._cluster.http.request(method, f"/admin/workers/{path}", **body)
        ).raise_for_status()

    async def _await_ready(self, worker):
        return await self._cluster.wait(lambda: self._cluster.member(worker))

    @asynccontextmanager
    async def _worker(self, rng, among=None):
        """Reserves a worker that no other fault is using, until the frontend lists it as ready."""
        among = among or self._cluster.workers
        worker = rng.choice([each for each in among if each not in self._busy] or among)
        async with self._exclusive(worker):
            yield worker
            await asyncio.sleep(1)  # The frontend may still time out on an outage that just ended.
            await self._await_ready(worker)

    @asynccontextmanager
    async def _exclusive(self, target):
        while target in self._busy:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self._busy.add(target)
        yield
        self._busy.remove(target)


async def _signal(worker, number):
    worker.signal(number)


async def _outage(rng):
    """Some are too short to be noticed, most are noticed, and some outlast a lease."""
    await asyncio.sleep(rng.uniform(1.5, 6.5))
