"""The cluster under test: etcd, NATS, a router, a frontend, and workers of both roles."""

import asyncio
import secrets
import subprocess
from contextlib import asynccontextmanager, suppress

import httpx
import psutil

from chaos.network import PartitionableNetwork
from support.deployment.namespaces import end
from support.processes import BATON
from support.programs.servers import find_program
from support.waiting import until

NUM_DECODE, NUM_PREFILL = 3, 2
PATIENCE_S = 120


class Service:
    """A process that is restarted whenever it exits, as an orchestrator would do."""

    def __init__(self, host, arguments, environment, log_file):
        self.host, self.name, self.arguments = host, host.name, arguments
        self._environment, self._log_file = environment, log_file
        self._popen = None
        self.may_start = asyncio.Event()
        self.may_start.set()

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._popen.pid).children():
                process.send_signal(number)
            # `nsenter` stops when its child does, and then wakes it when it is woken itself.
            if number.name == "SIGCONT":
                self._popen.send_signal(number)

    async def ended(self):
        popen = self._popen
        await until(lambda: popen.poll() is not None, PATIENCE_S)

    async def supervise(self):
        with self._log_file.open("a") as log:
            while await self.may_start.wait():
                command = self.host.command(map(str, self.arguments), "1000", self._environment)
                self._popen = subprocess.Popen(command, stdout=log, stderr=log)  # noqa: ASYNC220
                try:
                    while self._popen.poll() is None:  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
                finally:
                    end(self._popen)


class Cluster:
    def __init__(self, network, folder, model, mounts, worker_flags):
        self.network, self._folder = network, folder
        self._environment = {
            "HOME": "/nowhere",
            "BATON_CLUSTER_SECRET": secrets.token_hex(32),
            "BATON_ETCD_ENDPOINTS": "etcd:2379",
            "BATON_NATS_SERVER": "nats://nats:4222",
        }
        etcd, url = find_program("etcd", "etcd-server"), "http://0.0.0.0:2379"
        etcd_flags = f"--listen-client-urls={url}", f"--advertise-client-urls={url}"
        self.etcd = self._add("etcd", [etcd, f"--data-dir={folder}/etcd-data", *etcd_flags])
        self.nats = self._add("nats", [find_program("nats-server", "nats-server")])
        self.router = self._baton("router", "router", "--rpc-port=7000")
        self.frontend = self._baton(
            "frontend", "frontend", "--router-endpoint=router:7000", "--admin-networks=0.0.0.0/0"
        )
        roles = ["decode"] * NUM_DECODE + ["prefill"] * NUM_PREFILL
        self.workers = [
            self._baton(
                f"worker{n}", f"{role}-worker", f"--model={model}", *worker_flags, mounts=mounts
            )
            for n, role in enumerate(roles)
        ]
        self.services = [self.etcd, self.nats, self.router, self.frontend, *self.workers]
        self.socket_file = network.relay(8000, self.frontend.host, 8000)
        self.http = self.client()

    def client(self):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=str(self.socket_file), limits=limits)
        return httpx.AsyncClient(base_url="http://localhost", transport=transport, timeout=300)

    async def describe(self):
        try:
            return (await self.http.get("/admin/cluster")).json()
        except httpx.TransportError:
            return {"status": "starting", "workers": []}

    async def member(self, worker):
        """The worker's entry in `/admin/cluster`, or None unless it is ready."""
        members = (await self.describe())["workers"]
        ready = (each for each in members if each["state"] == "ready")
        return next((each for each in ready if each["host"] == worker.host.address), None)

    async def wait(self, condition):
        """Polls an async `condition`, slowly, because each poll adds to the frontend's load."""
        async with asyncio.timeout(PATIENCE_S):
            while not (result := await condition()):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        return result

    async def is_whole(self):
        cluster = await self.describe()
        num_ready = sum(each["state"] == "ready" for each in cluster["workers"])
        return (cluster["status"], num_ready) == ("healthy", len(self.workers))

    def _baton(self, name, *arguments, mounts=None):
        service = self._add(name, [BATON, *arguments], mounts)
        service.arguments.append(f"--host={service.host.address}")
        return service

    def _add(self, name, arguments, mounts=None):
        host = self.network.add_host([name], mounts or {})
        return Service(host, arguments, self._environment, self._folder / f"{name}.log")


@asynccontextmanager
async def running_cluster(folder, model, mounts, worker_flags):
    with PartitionableNetwork(folder) as network:
        cluster = Cluster(network, folder, model, mounts, worker_flags)
        async with cluster.http, asyncio.TaskGroup() as group:
            tasks = [group.create_task(service.supervise()) for service in cluster.services]
            await cluster.wait(cluster.is_whole)
            yield cluster
            for task in tasks:
                task.cancel()
