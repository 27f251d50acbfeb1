"""Mutual TLS between services: which callers are accepted, and the errors that the others get."""

import os
import sys
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from socket import inet_aton

import grpc
import psutil
import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID
from grpc_health.v1 import health_pb2

from baton.protos import router_pb2, worker_pb2
from baton.runtime.discovery.file import FileDiscovery
from baton.runtime.errors import SettingsError
from baton.runtime.rpc.client import addressed_to, open_channel
from baton.runtime.rpc.server import bind_server, run_server
from baton.runtime.rpc.trust import Trust, Untrusted
from baton.runtime.settings.cluster import TrustSection
from baton.runtime.settings.commands import KvWorkerSettings, RouterServiceSettings
from baton.runtime.settings.router import RouterSettings
from baton.wiring.router import serve_router
from baton.wiring.worker import prepare_worker
from support.deployment.namespaces import Network, end, require_namespaces
from support.in_process import (
    at_rest,
    complete,
    random_prompt,
    running_cluster,
    running_frontend,
    running_worker,
    workers_in_state,
)
from support.inputs.cards import worker_card
from support.inputs.certificates import OTHER_SECRET, SECRET, Authority
from support.processes import BATON, refusal, serving, started
from support.waiting import until

RIGHT, WRONG = {"cluster_secret": SECRET}, {"cluster_secret": OTHER_SECRET}
INSECURE = {"cluster_trust": "insecure"}


def trust_of(settings):
    return Trust.of(TrustSection(**settings))


@pytest.fixture
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates") / "ours")


@pytest.fixture
def foreign(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates") / "theirs").issue("stranger")


@pytest.fixture(params=["secret", "files"])
def member(request, authority):
    """Makes the settings of one more service. Copies of the secret differ in whitespace."""
    if request.param == "files":
        return authority.issue
    return lambda name: {"cluster_secret": f"{SECRET}\n" if name == "decode" else SECRET}


async def test_members_disaggregate_under_a_standalone_router(tiny_model, tmp_path, member):
    policy = RouterSettings(disaggregation="always")
    workers = [(role, member(role)) for role in ("decode", "prefill")]
    frontend = member("frontend") | {"router": RouterSettings(disaggregation="never")}
    async with (
        serve_router(
            RouterServiceSettings(discovery_dir=tmp_path, router=policy, **member("router"))
        ) as router,
        running_cluster(tiny_model, tmp_path, *workers, router_endpoint=router, **frontend) as up,
    ):
        http, *running = up

        async def router_knows_both():  # The frontend's own plan would have no prefill worker.
            plan = await http.post("/admin/route", json={"prompt": random_prompt(100)})
            return running[1].card.id in str(plan.json()["candidates"])

        await until(router_knows_both)
        _, record = await complete(http, random_prompt(100))
        assert (record["tokens"]["transferred"], record["transport"]) == (96, "tcp")
        await at_rest(*running)


async def status_of(address, trust, method, metadata):
    async with open_channel(address, trust) as channel:
        call = channel.unary_stream(method)(b"", metadata=metadata, timeout=30)
        try:
            await call.read()
        except grpc.aio.AioRpcError as error:
            return error.code()
        call.cancel()
        return grpc.StatusCode.OK


async def test_no_stranger_can_call_any_method(tiny_model, tmp_path, member, foreign):
    own = trust_of(member("caller"))
    strangers = [trust_of(each) for each in (INSECURE, {}, WRONG, foreign)]
    # These accept the server, so that it is the server that must refuse.
    for key, chain in [(None, None), *((s.identity.key, s.identity.chain) for s in strangers[1:])]:
        strangers.append(Trust(replace(own.identity, key=key, chain=chain)))
    async with (
        running_worker(tiny_model, "decode", tmp_path, **member("decode")) as worker,
        serve_router(RouterServiceSettings(discovery_dir=tmp_path, **member("router"))) as router,
    ):
        metadata = addressed_to(worker.card.peer)
        for address, module in (worker.card.address, worker_pb2), (router, router_pb2):
            files = module.DESCRIPTOR, health_pb2.DESCRIPTOR
            services = (service for file in files for service in file.services_by_name.values())
            for method in (f"/{s.full_name}/{m.name}" for s in services for m in s.methods):
                codes = {await status_of(address, each, method, metadata) for each in strangers}
                assert codes == {grpc.StatusCode.UNAVAILABLE}, method
                assert await status_of(address, own, method, metadata) not in codes, method


@pytest.mark.parametrize(
    ("worker", "frontend", "words"),
    [
        (WRONG, RIGHT, "its certificate is not trusted"),
        ("foreign", RIGHT, "its certificate is not trusted"),
        ({}, RIGHT, "its certificate is not trusted"),
        (INSECURE, RIGHT, "it does not use TLS"),
        (INSECURE, {}, "it does not use TLS"),
        (RIGHT, INSECURE, "does not trust this service"),
        ({}, INSECURE, "does not trust this service"),
    ],
)
async def test_a_mismatched_worker_gets_no_requests_and_the_flag_is_named(
    tiny_model, tmp_path, foreign, caplog, worker, frontend, words
):
    worker = foreign if worker == "foreign" else worker
    async with (
        running_worker(tiny_model, "decode", tmp_path, **worker),
        running_frontend(tmp_path, **frontend) as http,
    ):
        (listed,) = await workers_in_state(http, "unreachable", 1)
        assert words in listed["problem"]
        assert "--cluster-secret" in listed["problem"]
        await until(lambda: words in caplog.text)
        assert (await http.get("/health")).status_code == 503


async def test_a_certificate_is_good_only_for_the_host_that_it_names(
    tiny_model, tmp_path, authority
):
    elsewhere = authority.issue("elsewhere", "127.0.0.9")
    with pytest.raises(SettingsError, match="a host that its --cluster-cert-file does not name"):
        async with running_worker(tiny_model, "decode", tmp_path, **elsewhere):
            pass
    server, port = bind_server("127.0.0.1", 0, trust_of(elsewhere))
    async with (
        run_server(server),
        FileDiscovery(tmp_path).register(worker_card("poser", address=f"127.0.0.1:{port}")),
        running_frontend(tmp_path, **authority.issue("frontend")) as http,
    ):
        (listed,) = await workers_in_state(http, "unreachable", 1)
        assert "does not name the host" in listed["problem"]


def test_each_mistake_in_the_settings_is_one_clear_line(authority, foreign, tmp_path):
    good, junk = authority.issue("good"), tmp_path / "junk"
    junk.write_bytes(b"\xff junk")
    mistakes = {
        "at least 32 characters; make one with `openssl": {"cluster_secret": "x" * 31 + "\n"},
        "--cluster-secret and --cluster-ca-file exclude": good | RIGHT,
        "and --cluster-trust insecure exclude": RIGHT | INSECURE,
        "add --cluster-key-file": good | {"cluster_key_file": None},
        "No such file.*--cluster-ca-file": good | {"cluster_ca_file": tmp_path / "absent"},
        "--cluster-ca-file takes PEM": good | {"cluster_ca_file": junk},
        "--cluster-cert-file takes PEM": good | {"cluster_cert_file": good["cluster_key_file"]},
        "--cluster-key-file takes a PEM": good | {"cluster_key_file": junk},
        "is not the key of": good | {"cluster_key_file": foreign["cluster_key_file"]},
        "peers would refuse": good | {"cluster_ca_file": foreign["cluster_ca_file"]},
        "has expired": authority.issue("old", days=-1),
        "purpose": authority.issue("half", purposes=[ExtendedKeyUsageOID.SERVER_AUTH]),
    }
    for words, settings in mistakes.items():
        with pytest.raises(SettingsError, match=rf"\A.*{words}.*\Z"):
            trust_of(settings)


async def test_nothing_listens_off_loopback_without_trust(tmp_path):
    common = {"model": str(tmp_path / "never loaded"), "discovery_dir": tmp_path}
    for flag in "host", "advertise_host":
        with pytest.raises(SettingsError, match=f"--{flag.replace('_', '-')} .*--cluster-secret"):
            prepare_worker(KvWorkerSettings(**common, **{flag: "worker.invalid"}), "decode")
    with pytest.raises(SettingsError, match=r"--host .*--cluster-trust insecure"):
        await AsyncExitStack().enter_async_context(
            serve_router(RouterServiceSettings(host="router.invalid"))
        )


def test_only_loopback_is_trusted_by_default():
    for address in "127.0.0.1:1", "127.8.8.8:1", "[::1]:1", "localhost:1":
        trust_of({}).check_peer(address)
    for address in "0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.invalid:1", "localhost":
        with pytest.raises(Untrusted):
            trust_of({}).check_peer(address)
        for settings in RIGHT, INSECURE:
            trust_of(settings).check_peer(address)


async def test_nothing_is_dialled_off_loopback_without_trust(tmp_path, monkeypatch):
    line = refusal("frontend", "--port=0", f"--discovery-dir={tmp_path}", "--router-endpoint=:1")
    assert "--cluster-secret" in line
    monkeypatch.delattr(grpc.aio, "secure_channel")
    async with (
        FileDiscovery(tmp_path).register(worker_card("far", address="worker.invalid:1")),
        running_frontend(tmp_path) as http,
    ):
        (listed,) = await workers_in_state(http, "unreachable", 1)
        assert "--cluster-secret" in listed["problem"]


def test_a_cluster_listens_only_on_its_host_and_shows_its_secret_nowhere(tiny_model):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("UCX_")}
    flags = "--engine=mock", "--log-level=debug", "--disaggregation=always"
    with serving(tiny_model, *flags, env=variables | {"BATON_CLUSTER_SECRET": SECRET}) as up:
        process, http = up
        reply = http.post("/v1/completions", json={"prompt": random_prompt(100), "max_tokens": 1})
        record = http.get(f"/admin/requests/{reply.headers['x-request-id']}")
        assert record.json()["tokens"]["transferred"] == 96
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        sockets = [each for member in family for each in member.net_connections("inet")]
        bound = [s.laddr.ip for s in sockets if s.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)]
        assert len(bound) >= 5  # HTTP, and each worker's gRPC and TCP.
        assert {ip.removeprefix("::ffff:") for ip in bound} == {"127.0.0.1"}
        pages = [http.get(path).text for path in ("/admin/cluster", "/health", "/metrics")]
        arguments = [str(member.cmdline()) for member in family]
        log = process.log
    assert SECRET not in "".join([*pages, *arguments, record.text, log])


def test_with_the_opt_out_a_worker_serves_on_its_host_and_on_no_other(tiny_model):
    require_namespaces()
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        Network(Path(folder)) as network,
    ):
        host = network.add_host(["worker"], {})
        flags = f"--model={tiny_model}", "--engine=mock", f"--discovery-dir={folder}/workers"
        worker = [str(BATON), "decode-worker", *flags, f"--host={host.address}"]
        program, *arguments = host.command(worker, "1", {"HOME": folder})
        assert "--cluster-trust insecure" in refusal(*arguments, program=program)
        with started(*arguments, "--cluster-trust=insecure", program=program) as process:
            process.await_log(r"w-\w+ serves")
            (inside,) = psutil.Process(process.pid).children()
            # The kernel's tables for that network, whose only process this is.
            tables = [Path(f"/proc/{inside.pid}/net/{name}") for name in ("tcp", "tcp6")]
            rows = [r.split() for t in tables if t.exists() for r in t.read_text().splitlines()]
            end(process.popen)
    # An IPv4 address is the last word of the IPv6 one that it is mapped to.
    listening = [row[1].partition(":")[0][-8:] for row in rows if row[3] == "0A"]
    assert len(listening) >= 2
    assert set(listening) == {f"{int.from_bytes(inet_aton(host.address), sys.byteorder):08X}"}
