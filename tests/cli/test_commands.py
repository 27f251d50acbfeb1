import json
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from os import environ

import httpx
import openai
import psutil
import pytest

from baton.runtime.host.network import listen
from support.in_process import random_prompt
from support.models import edit_json
from support.processes import refusal, serving, started, workers
from support.waiting import wait_for


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-P", "-X", "importtime", "-m", "baton", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "decode-worker" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"pydantic", "numpy", "grpc", "torch", "rich"}


def test_serve_prints_a_curl_line_that_works_and_listens_on_loopback_only(tiny_model):
    with serving(tiny_model, "--served-model-name", "it's $MINE") as (process, http):
        _, url, _, header, _, body = shlex.split(process.await_log("curl .*\n")[0])
        reply = httpx.post(url, content=body, headers=[header.split(": ")])
        assert reply.json()["model"] == "it's $MINE"
        assert sorted(worker["role"] for worker in workers(http)) == ["decode", "prefill"]
        assert {worker["kernels"] for worker in workers(http)} == {"native"}
        assert "the longest sequence is 1024 (the model's limit)" in process.log
        children = psutil.Process(process.pid).children()
        sockets = [s for child in children for s in child.net_connections() if s.status == "LISTEN"]
        assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("number", "when"),
    [
        (signal.SIGINT, "starting"),
        (signal.SIGTERM, "ready"),
        (signal.SIGKILL, "ready"),
        pytest.param(signal.SIGINT, "ready", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, "starting", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, "starting", marks=pytest.mark.slow),
    ],
)
def test_serve_leaves_no_process_behind(tiny_model, tmp_path, number, when):
    options = {
        "env": environ | {"TMPDIR": str(tmp_path)},
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with started("serve", tiny_model, "--port", 0, **options) as process:
        supervisor = psutil.Process(process.pid)
        wait_for(lambda: len(supervisor.children()) == 3)
        if when == "ready":
            process.await_log("curl")
            supervisor.children()[0].suspend()
        children = supervisor.children()
        process.popen.send_signal(number)
        status = process.popen.wait(30)
        wait_for(lambda: all(map(is_gone, children)), patience_s=20)
        if number != signal.SIGKILL:
            assert (status, list(tmp_path.iterdir())) == (0, [])
            assert "Traceback" not in process.log


@pytest.mark.parametrize(
    ("signals", "timeout_s", "last_event"),
    [
        ([signal.SIGTERM], 60, b"data: [DONE]"),
        pytest.param([signal.SIGTERM], 0, b'data: {"error":', marks=pytest.mark.slow),
        pytest.param([signal.SIGTERM] * 2, 60, b'data: {"error":', marks=pytest.mark.slow),
        ([signal.SIGINT], 60, b'data: {"error":'),
    ],
    ids=["drained", "past the timeout", "twice", "Ctrl-C"],
)
def test_stopping_serve_finishes_a_stream_or_ends_it_with_an_error(
    tiny_model, signals, timeout_s, last_event
):
    flags = "--engine=mock", "--kv-transport=tcp", "--prefill=0", "--drain-timeout", timeout_s
    with serving(tiny_model, *flags) as (process, http):
        num_tokens = 300 if b"DONE" in last_event else 1000
        body = {"prompt": "a", "max_tokens": num_tokens, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=body) as response:
            for number in signals:
                process.popen.send_signal(number)
                if number == signal.SIGTERM:  # Two signals at once may arrive as one.
                    process.await_log("draining")
            assert response.read().split(b"\n\n")[-2].startswith(last_event)
        assert process.popen.wait(30) == 0
        assert "Traceback" not in process.log


@pytest.mark.parametrize("timeout_s", [60, pytest.param(0, marks=pytest.mark.slow)])
def test_serve_restarts_a_dead_worker_and_its_stream_goes_on_there_or_raises(tiny_model, timeout_s):
    flags = "--engine=mock", "--kv-transport=tcp", "--prefill=0", "--failover-timeout", timeout_s
    with serving(tiny_model, *flags) as (process, http):
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)
        options = {"model": "tiny", "prompt": "a", "max_tokens": 150, "seed": 1}
        create = partial(client.completions.create, extra_body={"ignore_eos": True}, **options)
        (first,) = workers(http)
        stream = create(stream=True)
        psutil.Process(first["pid"]).kill()
        if timeout_s:
            assert "".join(chunk.choices[0].text for chunk in stream) == create().choices[0].text
        else:
            with pytest.raises(openai.APIError, match="--failover-timeout"):
                list(stream)
        wait_for(
            lambda: any(w["state"] == "ready" and w["id"] != first["id"] for w in workers(http))
        )
        assert "was killed by signal 9; starting it again" in process.log


@pytest.mark.slow
@pytest.mark.parametrize("frontend_first", [True, False])
def test_eight_workers_need_no_port_flags_and_any_order_works(tiny_model, tmp_path, frontend_first):
    with ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(started(*arguments, env=environment))

        def start_frontend():
            frontend = start(
                "frontend",
                "--port",
                0,
                "--router-mode",
                "round-robin",
                "--disaggregation",
                "always",
            )
            url = frontend.await_log(r"listening on (\S+),")[1]
            return stack.enter_context(httpx.Client(base_url=url))

        # With no flag, they meet in the user's state folder.
        environment = environ | {"XDG_STATE_HOME": str(tmp_path), "BATON_ENGINE": "mock"}
        http = start_frontend() if frontend_first else None
        roles = ["prefill", "decode"] * 4
        processes = [start(f"{role}-worker", "--model", tiny_model) for role in roles]
        cards = [process.card(tmp_path / "baton/discovery") for process in processes]
        http = http or start_frontend()
        wait_for(lambda: [worker["state"] for worker in workers(http)] == ["ready"] * 8)

        used = set()
        for seed in range(4):
            reply = http.post("/v1/completions", json={"prompt": random_prompt(50, seed)}).json()
            record = http.get(f"/admin/requests/{reply['id']}").json()
            assert record["tokens"]["transferred"] == 48
            used |= {record["decode_worker"], record["prefill_worker"]}
        assert used == {card.id for card in cards}
        probe = [sys.executable, "-P", "-m", "baton.probe", cards[0].address]
        assert subprocess.run(probe, env=environment).returncode == 0


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.mark.parametrize(
    "command",
    [pytest.param(["serve", "--port", 0], marks=pytest.mark.slow), ["decode-worker"]],
    ids=lambda c: c[0],
)
def test_a_mistake_in_the_model_is_one_line(command, model_copy, tmp_path):
    assert "there is no folder" in refusal(*command, "--model", tmp_path / "missing")
    small_pool = "--kv-cache-tokens", 256, "--max-model-len", 512
    assert "raise --kv-cache-tokens" in refusal(*command, "--model", model_copy, *small_pool)
    edit_json(model_copy / "config.json", architectures=["RwkvForCausalLM"])
    assert "RwkvForCausalLM is not supported" in refusal(*command, "--model", model_copy)


def test_a_model_that_the_hub_lacks_is_one_line(tmp_path):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404, explain=json.dumps({"error": "Repository not found"}))

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        arguments = "serve", "nobody/nothing", "--port", 0
        assert "check the name" in refusal(*arguments, env=environ | variables)
        hub.shutdown()
    assert "check the network" in refusal(*arguments, env=environ | variables)


def test_a_taken_port_is_one_line(tiny_model):
    with listen("127.0.0.1", 0, "") as taken:
        port = taken.getsockname()[1]
        for command, flag in (
            ("serve", "--http-port"),
            ("frontend", "--http-port"),
            ("decode-worker", "--rpc-port"),
        ):
            line = refusal(command, "--model", tiny_model, flag, port)
            assert f"{port} is already in use; stop what holds it, or choose another {flag}" in line


def test_advertising_a_closed_port_is_one_line(tiny_model):
    line = refusal("prefill-worker", "--model", tiny_model, "--advertise-host", "127.0.0.2")
    assert "would advertise 127.0.0.2:" in line


def test_other_mistakes_are_one_line(tiny_model):
    assert "invalid choice" in refusal("serf")
    assert "give --model" in refusal("decode-worker")
    assert "is given with --model" in refusal("decode-worker", tiny_model)
    assert "--router-mode is 'best'" in refusal("frontend", "--router-mode", "best")
    broken = "--chat-template", "{% if %}"
    assert "template has a syntax error" in refusal("serve", tiny_model, "--port", 0, *broken)
