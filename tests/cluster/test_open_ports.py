"""With default settings, a caller without the user's secret gets in at the HTTP API alone."""

import os
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress

import grpc
import httpx
import pytest

from baton.runtime.rpc.certificates import derive_identity
from support.in_process import needs_ucx, random_prompt
from support.inputs.certificates import OTHER_SECRET
from support.open_ports import ports_of, process_tree
from support.processes import serving, started, workers
from support.waiting import PATIENCE_S, wait_for

MEMBER = "member.baton.invalid"  # What a secret's certificates name.


def grpc_status(address, credentials=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", MEMBER)]
    if credentials:
        channel = grpc.secure_channel(address, credentials, options)
    else:
        channel = grpc.insecure_channel(address, options[:1])
    with channel:
        try:
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=PATIENCE_S)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def keyless_read(host, port):
    """What a read of the TCP transport gets, with zeros for the key, before the port hangs up."""
    with socket.create_connection((host, port), PATIENCE_S) as connection:
        connection.sendall(bytes(16) + struct.pack("<I2Q", 1, 0, 4096))
        with suppress(ConnectionResetError), connection.makefile("rb") as reply:
            return reply.read(4096)
    return b""


def assert_closed_to_strangers(ports, secret):
    for host, port in ports:
        assert grpc_status(f"{host}:{port}") == grpc.StatusCode.UNAVAILABLE
    # These accept the server's certificate, so that it is the server that must refuse.
    ours = derive_identity(secret)
    theirs = derive_identity(OTHER_SECRET)
    for host, port in ports:
        for identity in (None, None), (theirs.key, theirs.chain):
            credentials = grpc.ssl_channel_credentials(ours.authority, *identity)
            assert grpc_status(f"{host}:{port}", credentials) == grpc.StatusCode.UNAVAILABLE
        assert len(keyless_read(host, port)) <= 7  # The size of a TLS alert.


def transport_of_a_prompt(http):
    body = {"prompt": random_prompt(100), "max_tokens": 2}
    reply = http.post("/v1/completions", json=body).json()
    record = http.get(f"/admin/requests/{reply['id']}").json()
    assert record["tokens"]["transferred"] == 96
    return record["transport"]


@needs_ucx
@pytest.mark.parametrize(
    ("flags", "num_ports"),
    [(["--engine=mock"], 4), pytest.param(["--tensor-parallel-size=2"], 6, marks=pytest.mark.slow)],
    ids=["one rank", "two ranks"],
)
def test_every_other_port_of_baton_serve_refuses_strangers(tiny_model, tmp_path, flags, num_ports):
    variables = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with serving(tiny_model, "--disaggregation=always", *flags, env=variables) as (process, http):
        assert transport_of_a_prompt(http) == "ucx"
        ports = ports_of(*process_tree(process.pid)) - {("127.0.0.1", http.base_url.port)}
        assert len(ports) == num_ports  # Each worker's gRPC, and each rank's TCP transport.
        children = process_tree(process.pid)[1:]
        (secret,) = {child.environ()["_BATON_RUN_SECRET"] for child in children}
        assert_closed_to_strangers(ports, secret)
        assert secret not in process.log + str([child.cmdline() for child in children])
    assert not any(tmp_path.iterdir())


def test_a_worker_started_by_hand_can_join_baton_serve_through_its_folder(tiny_model, tmp_path):
    flags = "--engine=mock", f"--discovery-dir={tmp_path}"
    with (
        serving(tiny_model, "--prefill=0", *flags) as (_, http),
        started("decode-worker", f"--model={tiny_model}", *flags) as worker,
    ):
        worker.await_log("serves")
        wait_for(lambda: [worker["state"] for worker in workers(http)] == ["ready"] * 2)


def test_services_started_apart_share_a_secret_and_refuse_strangers(tiny_model, tmp_path):
    variables = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(started(*arguments, env=variables))

        model = f"--model={tiny_model}", "--engine=mock"
        services = [
            start("router"),
            start("decode-worker", *model),
            start("prefill-worker", *model),
        ]
        frontend = start("frontend", "--port=0", "--disaggregation=always")
        url = frontend.await_log(r"listening on (\S+),")[1]
        router = services[0].await_log(r"listening on (\S+);")[1]
        http = stack.enter_context(httpx.Client(base_url=url, timeout=PATIENCE_S))
        for worker in services[1:]:
            worker.await_log("serves")
        wait_for(lambda: [worker["state"] for worker in workers(http)] == ["ready"] * 2)
        assert transport_of_a_prompt(http)
        ports = ports_of(*(each for service in services for each in process_tree(service.pid)))
        assert len(ports) == 5
        assert_closed_to_strangers(ports, (tmp_path / "baton/cluster-secret").read_text())
        assert ports_of(*process_tree(frontend.pid)) == {("127.0.0.1", http.base_url.port)}

        probe = [sys.executable, "-P", "-m", "baton.probe", router]
        assert subprocess.run(probe, env=variables).returncode == 0
        assert subprocess.run(probe).returncode == 1  # With another state folder.
