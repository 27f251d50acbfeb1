"""Serving continues when an optional service is down, and `/health` names that service."""

import asyncio
import re
import signal
from contextlib import ExitStack
from itertools import count

import pytest

from baton.runtime.settings.router import RouterSettings
from baton.runtime.tasks import in_background
from support.fault_checks import assert_no_leaks, text_of, undisturbed_texts
from support.in_process import (
    complete,
    random_prompt,
    running_frontend,
    running_worker,
    workers_in_state,
)
from support.processes import started
from support.programs.servers import Etcd, Nats, free_ports
from support.waiting import until


class Service:
    """A `baton` process with the controls of a test server."""

    def __init__(self, stack, *arguments):
        self._stack, self._arguments = stack, arguments
        self.start()

    def start(self):
        self._process = self._stack.enter_context(started(*self._arguments))
        self._process.await_log("listening on|serves")

    def stop(self):
        self._process.popen.kill()

    def freeze(self):
        self._process.popen.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.popen.send_signal(signal.SIGCONT)


@pytest.fixture
def optional_services(tiny_model):
    """The services by their names in /health, the shared settings, and the router's address."""
    with ExitStack() as stack:
        etcd, nats = stack.enter_context(Etcd()), stack.enter_context(Nats())
        (port,), flags = (
            free_ports(1),
            ("--etcd-endpoints", etcd.endpoint, "--nats-server", nats.url),
        )
        mock = "--model", tiny_model, "--engine=mock", "--mock-speedup=100", "--kv-transport=tcp"
        parts = {
            "prefill": Service(stack, "prefill-worker", *mock, *flags),
            "router": Service(
                stack, "router", "--rpc-port", port, "--disaggregation=always", *flags
            ),
            "nats": nats,
            "discovery": etcd,
        }
        shared = {"etcd_endpoints": [etcd.endpoint], "nats_server": [nats.url]}
        yield parts, shared, f"127.0.0.1:{port}"


async def reports_down(http, parts, down):
    async def does():
        health, metrics = await http.get("/health"), (await http.get("/metrics")).text
        assert health.status_code == 200
        gauges = dict(re.findall(r'baton_part_up\{part="(\w+)"\} (\S+)', metrics))
        bodies = health.json(), (await http.get("/admin/cluster")).json()
        await asyncio.sleep(0.05)
        return gauges == {part: "0.0" if part in down else "1.0" for part in parts} and all(
            (body["status"], set(body["missing"])) == ("degraded" if down else "healthy", down)
            for body in bodies
        )

    await until(does)


@pytest.mark.parametrize(
    ("fault", "repair"), [("stop", "start"), pytest.param("freeze", "thaw", marks=pytest.mark.slow)]
)
async def test_each_part_goes_in_turn_until_none_is_left_and_then_comes_back(
    tiny_model, tmp_path, optional_services, fault, repair
):
    (parts, shared, router), down, answers = optional_services, set(), []

    async def client():
        for seed in count():
            answers.append(await complete(http, random_prompt(100, seed)))
            await asyncio.sleep(0.1)

    async def keeps_serving():
        await reports_down(http, parts, down)
        target = len(answers) + 2
        await until(lambda: len(answers) >= target)

    def is_disaggregated():
        return answers and answers[-1][1]["tokens"]["transferred"]

    # Only the standalone router disaggregates, which shows that it is in use again.
    frontend = {"router_endpoint": router, "router": RouterSettings(disaggregation="never")}
    async with (
        running_frontend(tmp_path, **shared, **frontend) as http,
        running_worker(tiny_model, "decode", tmp_path, **shared) as decode,
    ):
        await workers_in_state(http, "ready", 2)
        async with assert_no_leaks(http, decode), in_background(client()):
            await until(is_disaggregated)
            for name, part in parts.items():
                await asyncio.to_thread(getattr(part, fault))
                down.add(name)
                await keeps_serving()
            for name, part in reversed(parts.items()):
                await asyncio.to_thread(getattr(part, repair))
                down.remove(name)
                await keeps_serving()
            await until(is_disaggregated)
    prompts = (random_prompt(100, seed) for seed in range(len(answers)))
    assert [text_of(reply) for reply, _ in answers] == await undisturbed_texts(tiny_model, prompts)
