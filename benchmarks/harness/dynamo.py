"""NVIDIA Dynamo's frontend and KV router, in front of its own mock workers."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from harness.isolation import require_isolation
from harness.mock_cluster import MODEL, NUM_WORKERS, Frontend, model_folder

_READY_TIMEOUT_S = 120
_HOSTS = "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM"


@contextmanager
def running_dynamo(python: str, speedup: float) -> Iterator[Frontend]:
    """`python` is that of an environment with `ai-dynamo`. What is not set here is its default."""
    require_isolation()  # It listens on every interface, and dials a default etcd.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("w"))
        variables = os.environ | {f"DYN_{name}_HOST": "127.0.0.1" for name in _HOSTS}
        variables |= {"DYN_FILE_KV": str(folder / "discovery"), "PYTHONPATH": ""}

        def start(module: str, *flags: str) -> subprocess.Popen[bytes]:
            command = [python, "-m", module, "--discovery-backend=file", *flags]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, cwd=folder)
            stack.enter_context(process)
            stack.callback(process.kill)  # Asked politely, it waits for a grace period.
            return process

        frontend = start(
            "dynamo.frontend", "--http-host=127.0.0.1", f"--http-port={port}", "--router-mode=kv"
        )
        workers = start(
            "dynamo.mocker",
            *(f"--model-path={model_folder()}", f"--model-name={MODEL}"),
            *(f"--num-workers={NUM_WORKERS}", f"--speedup-ratio={speedup}"),
        )
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _READY_TIMEOUT_S
        while not _is_ready(url):
            time.sleep(0.1)
            has_ended = frontend.poll() is not None or workers.poll() is not None
            if has_ended or time.monotonic() > deadline:
                sys.exit(f"Dynamo did not start:\n{(folder / 'log').read_text()}")
        yield Frontend(url, frontend.pid)


def _is_ready(url: str) -> bool:
    """Its `/health` is 200 even without workers."""
    with suppress(httpx.TransportError), httpx.Client(base_url=url, trust_env=False) as http:
        instances = http.get("/health").json().get("instances", [])
        if sum(instance["endpoint"] == "generate" for instance in instances) >= NUM_WORKERS:
            body = {"model": MODEL, "prompt": "a", "max_tokens": 1}
            return http.post("/v1/completions", json=body).is_success
    return False
