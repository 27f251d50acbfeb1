"""The compose file's own commands, variables and health checks, run as separate hosts."""

import itertools
import json
import math
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from baton.kvtransfer.ucx_setup import installed_runtimes
from support import models
from support.deployment.compose import read_config, up
from support.deployment.dockerfile import ROOT
from support.processes import workers
from support.programs.servers import find_program, find_valkey
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FRONTEND, JAEGER, PROMETHEUS = 8001, 16687, 9090


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "compose", folder / "compose")
    return folder


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    return tmp_path_factory.mktemp("volumes")


@pytest.fixture(scope="module")
def project(checkout, tiny_model, volumes):
    models.copy(tiny_model, volumes / "models/tiny")
    services = read_config(
        "monitoring",
        folder=checkout,
        MODEL="/models/tiny",
        FRONTEND_PORT=str(FRONTEND),
        JAEGER_PORT=str(JAEGER),
        OTEL_TRACES_EXPORTER="zipkin",  # conda-forge's Jaeger is older than OTLP.
    )
    del services["grafana"]  # Debian has none.
    with up(services, volumes, scale={"decode": 2}) as project:
        http = project.ports[FRONTEND]
        wait_for(lambda: [worker["state"] for worker in workers(http)] == ["ready"] * 3)
        yield project


@pytest.fixture
def http(project):
    return project.ports[FRONTEND]


def chat(http, **headers):
    """Send a prompt that no worker has seen, and return the record of it."""
    messages = [{"role": "user", "content": secrets.token_hex(60)}]
    body = {"messages": messages, "max_tokens": 8, "ignore_eos": True}
    reply = http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()
    assert reply.json()["usage"]["completion_tokens"] == 8
    return http.get(f"/admin/requests/{reply.headers['x-request-id']}").json()


def test_each_worker_is_known_by_its_own_host_name(project, http):
    assert {(worker["role"], worker["host"]) for worker in workers(http)} == {
        (role, container.host.name)
        for role in ("prefill", "decode")
        for container in project.containers[role]
    }


def test_a_prompt_is_computed_on_one_host_and_decoded_on_each_of_the_others(project, http):
    ids = {
        role: {w["id"] for w in workers(http) if w["role"] == role} for role in project.containers
    }
    best_transport = "ucx" if installed_runtimes() else "tcp"
    http.patch("/admin/router", json={"mode": "round-robin"}).raise_for_status()
    records = [chat(http), chat(http)]
    http.patch("/admin/router", json={"mode": "latency"}).raise_for_status()

    assert {record["decode_worker"] for record in records} == ids["decode"]
    for record in records:
        assert {record["prefill_worker"]} == ids["prefill"]
        assert (record["fallback"], record["transport"]) == (None, best_transport)
        assert record["tokens"]["transferred"] > record["tokens"]["prompt"] / 2


def test_the_console_and_its_data_need_no_key_from_outside(http):
    record = chat(http)
    page = http.get("/").raise_for_status()
    assert page.headers["content-type"].startswith("text/html")
    for path in re.findall(r'(?:src|href)="([^":]+\.(?:js|css))"', page.text):
        http.get(path).raise_for_status()
    assert record["id"] in http.get("/admin/requests").raise_for_status().text
    assert http.get("/admin/activity").raise_for_status().json()


def test_saving_the_policy_as_an_editor_does_changes_the_routing(checkout, http):
    policy = checkout / "compose/policy/policy.toml"
    original = policy.read_text()

    def save(disaggregation):
        draft = policy.with_suffix(".new")
        draft.write_text(original.replace('= "always"', f'= "{disaggregation}"'))
        draft.replace(policy)
        wait_for(lambda: http.get("/admin/router").json()["disaggregation"] == disaggregation)

    save("never")
    assert chat(http)["prefill_worker"] is None
    save("always")
    assert chat(http)["prefill_worker"] is not None


def test_a_trace_reaches_jaeger_from_every_service(project, http):
    trace_id = secrets.token_hex(16)
    record = chat(http, traceparent=f"00-{trace_id}-{secrets.token_hex(8)}-01")
    assert record["trace_url"] == f"http://localhost:{JAEGER}/trace/{trace_id}"

    def services():
        traces = project.ports[JAEGER].get(f"/api/traces/{trace_id}").json()["data"] or []
        return {entry["serviceName"] for trace in traces for entry in trace["processes"].values()}

    names = "frontend", "router", "prefill-worker", "decode-worker"
    wait_for(lambda: services() == {f"baton-{name}" for name in names})


def test_every_query_of_the_dashboard_has_data(project, http):
    dashboard = json.loads((ROOT / "compose/grafana/dashboards/baton.json").read_text())
    targets = list(itertools.chain(*(panel["targets"] for panel in dashboard["panels"])))
    (variable,) = dashboard["templating"]["list"]

    def query(expression):
        expression = expression.replace("$__rate_interval", "1m").replace("$model", "/models/tiny")
        reply = project.ports[PROMETHEUS].get("/api/v1/query", params={"query": expression}).json()
        assert reply["status"] == "success", reply
        return [row for row in reply["data"]["result"] if not math.isnan(float(row["value"][1]))]

    def requests_have_a_rate():
        chat(http)
        # A reply of one repeated token makes the worker speculate.
        repeating = {"prompt": [7] * 40, "max_tokens": 40, "logit_bias": {"7": 100}}
        http.post("/v1/completions", json=repeating).raise_for_status()
        counters = "kv_transfer_bytes", "spec_decode_num_draft_tokens"
        return all(query(f"rate(baton_{name}_total[1m]) > 0") for name in counters)

    wait_for(requests_have_a_rate)
    for target in targets:
        rows = query(target["expr"])
        assert rows, target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == set(rows[0]["metric"])
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert {row["metric"][label] for row in query(metric)} == {"/models/tiny"}


def test_a_neighbour_without_the_secret_is_refused(project):
    for name in "router", "decode":
        container = project.containers[name][0]
        probe = [sys.executable, "-m", "baton.probe", f"{container.host.name}:7000"]
        command = project.containers["nats"][0].host.command(probe, "65534", {})
        assert "is not healthy" in subprocess.run(command, capture_output=True, text=True).stderr
        assert container.is_healthy()


def beside(project, *command):
    """Run a command on the network, as a user who has none of the project's files."""
    host, variables = project.containers["jaeger"][0].host, {"PATH": os.environ["PATH"]}
    return subprocess.run(host.command(command, "1000", variables), capture_output=True, text=True)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_etcd_refuses_a_client_without_its_certificate(project, scheme):
    etcdctl = find_program("etcdctl", "etcd-client"), f"--endpoints={scheme}://etcd:2379"
    flags = "--command-timeout=2s", "--insecure-skip-tls-verify", "--insecure-transport=false"
    result = beside(project, *etcdctl, *flags, "get", "--prefix", "/baton")
    assert (result.returncode, result.stdout) == (1, "")
    assert "deadline exceeded" in result.stderr
    assert project.containers["etcd"][0].is_healthy()


def test_nats_refuses_a_client_without_its_token(project):
    connect = "nats.connect('nats://nats:4222', allow_reconnect=False, max_reconnect_attempts=1)"
    result = beside(project, sys.executable, "-c", f"import asyncio, nats; asyncio.run({connect})")
    assert result.returncode == 1
    assert "Authorization Violation" in result.stderr


def test_responses_are_stored_in_a_valkey_that_is_locked_capped_and_off_the_disk(
    project, http, volumes
):
    def cli(*arguments):
        client = Path(find_valkey()).with_name("valkey-cli")
        return beside(project, client, "-h", "valkey", *arguments).stdout.split()

    made = http.post("/v1/responses", json={"input": "the baton", "max_output_tokens": 2}).json()
    assert cli("keys", "*")[0] == "NOAUTH"
    key = "-a", urlsplit((volumes / "credentials/valkey-url").read_text()).password
    assert cli(*key, "keys", f"*{made['id']}")
    assert cli(*key, "config", "get", "save") == ["save"]
    assert cli(*key, "config", "get", "maxmemory") == ["maxmemory", str(256 << 20)]


def test_no_other_port_is_open_to_the_network(project):
    expected = {"pod": set(), "etcd": {2379}, "nats": {4222}, "router": {7000}, "frontend": {8000}}
    expected["valkey"] = {6379}
    for name, ports in expected.items():
        assert project.containers[name][0].host.open_ports() == ports, name
    # conda-forge's Jaeger still has an agent, on 5778, and no OTLP.
    assert project.containers["jaeger"][0].host.open_ports() - {5778, 4318} == {9411, 16686}
    for worker in *project.containers["prefill"], *project.containers["decode"]:
        assert len(worker.host.open_ports() - {7000}) == 1  # That of the TCP transport.


def test_credentials_are_private_and_on_no_command_line(project, volumes):
    files = list((volumes / "credentials").iterdir())
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    token = urlsplit((volumes / "credentials/nats-url").read_text()).username
    assert len(token) == 64
    password = urlsplit((volumes / "credentials/valkey-url").read_text()).password
    for process in psutil.process_iter(["cmdline"]):
        command_line = " ".join(process.info["cmdline"] or ())
        assert token not in command_line
        assert password not in command_line


@pytest.mark.parametrize("name", ["etcd", "nats", "prefill"])
def test_kv_moves_again_after_a_restart_with_the_same_credentials(project, http, volumes, name):
    def credentials():
        return {file: file.read_bytes() for file in (volumes / "credentials").iterdir()}

    before, (container,) = credentials(), project.containers[name]
    container.stop()
    container.start()
    project.await_health(name)
    wait_for(lambda: [worker["state"] for worker in workers(http)] == ["ready"] * 3)
    wait_for(lambda: chat(http)["tokens"]["transferred"])
    assert credentials() == before


def test_no_health_check_passes_without_its_service(project):
    """This test must come last, because it stops the services."""
    for name, (container, *_) in project.containers.items():
        if name == "pod":  # It runs nothing that could fail while the container lives.
            continue
        container.stop()
        assert container.check_health().returncode != 0, name
