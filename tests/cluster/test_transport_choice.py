"""With `--kv-transport auto`, each pair of workers takes the best transport that connects them."""

import os
import subprocess
import sys
from concurrent.futures import Future

import pytest

from baton.runtime.errors import TransferError
from baton.runtime.settings.router import RouterSettings
from support.deployment.namespaces import end, require_namespaces
from support.in_process import (
    at_rest,
    complete,
    needs_ucx,
    random_prompt,
    running_cluster,
    workers_in_state,
)
from support.processes import BATON, started

pytestmark = needs_ucx

AUTO, ALWAYS = {"kv_transport": "auto"}, RouterSettings(disaggregation="always")


async def test_a_kv_fetch_goes_on_over_tcp_when_ucx_fails_and_the_next_one_starts_there(
    tiny_model, tmp_path, monkeypatch
):
    def fail(endpoint, ranges):
        failures.append(read := Future())
        read.set_exception(TransferError("no route"))
        return read

    workers, failures = [("decode", AUTO), ("prefill", AUTO)], []
    async with running_cluster(tiny_model, tmp_path, *workers, router=ALWAYS) as (http, *running):
        expected, record = await complete(http, random_prompt(100))
        assert (record["transport"], record["tokens"]["transferred"]) == ("ucx", 96)
        monkeypatch.setattr(running[0].engine.kv_connector.receiver.transports["ucx"], "read", fail)
        for salt in "ab":
            reply, record = await complete(http, random_prompt(100), cache_salt=salt)
            assert (record["transport"], record["tokens"]["transferred"]) == ("tcp", 96)
            assert reply["choices"] == expected["choices"]
        assert len(failures) == 1
        await at_rest(*running)


@pytest.mark.slow
async def test_a_worker_in_a_container_of_its_own_sends_kv_over_tcp_and_ucx_logs_nothing(
    tiny_model, tmp_path, capfd
):
    require_namespaces()
    apart = "--map-current-user", "--ipc", "--pid", "--fork", "--mount-proc"
    flags = f"--model={tiny_model}", "--engine=mock", f"--discovery-dir={tmp_path}"
    async with running_cluster(tiny_model, tmp_path, ("decode", AUTO), router=ALWAYS) as (http, _):
        with started(*apart, BATON, "prefill-worker", *flags, program="unshare") as sender:
            try:
                sender.await_log("over ucx or tcp")
                await workers_in_state(http, "ready", 2)
                _, record = await complete(http, random_prompt(100))
            finally:
                end(sender.popen)
    assert (record["transport"], record["tokens"]["transferred"]) == ("tcp", 96)
    assert "UCX  ERROR" not in "".join(capfd.readouterr())


COUNT = """
import psutil, sys
from baton.kernels.layout import KvLayout, KvMemory
from baton.kvtransfer.choice import open_transports
memory, me = KvMemory(KvLayout.uniform(1, 1, 64, 16, "float16"), 4), psutil.Process()
with open_transports(sys.argv[1], memory, "127.0.0.1", "127.0.0.1") as transports:
    num_ports = sum(each.status == "LISTEN" for each in me.net_connections())
    print(*transports, num_ports, any("SYSV" in each.path for each in me.memory_maps()))
"""


@pytest.mark.parametrize(
    ("wanted", "ucx_tls", "expected"),
    [
        *(("auto", given, "ucx tcp 1 False") for given in (None, "all", "sm,tcp", "^cma")),
        ("auto", "tcp", "tcp 1 False"),
        ("ucx", "posix,tcp", "ucx 1 False"),
    ],
)
def test_ucx_opens_a_port_or_memory_for_the_group_only_when_asked_for_by_name(
    wanted, ucx_tls, expected
):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("UCX_")}
    variables |= {"UCX_TLS": ucx_tls} if ucx_tls else {}
    said = subprocess.check_output([sys.executable, "-Pc", COUNT, wanted], env=variables, text=True)
    assert said.splitlines()[-1] == expected
