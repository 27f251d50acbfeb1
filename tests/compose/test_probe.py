"""`python -m baton.probe`, as a container's health check runs it."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from baton import probe
from baton.runtime.rpc.server import bind_server, run_server
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.cluster import TrustSection
from support.inputs.certificates import OTHER_SECRET, SECRET, Authority
from support.programs.servers import free_ports


def run_probe(*arguments, **settings):
    """Returns the probe's error, if any. It runs with a dead proxy, which it must ignore."""
    proxy = f"http://127.0.0.1:{free_ports(1)[0]}"
    variables = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()}
    variables |= {"http_proxy": proxy, "grpc_proxy": proxy}
    variables |= {f"BATON_{key.upper()}": str(value) for key, value in settings.items()}
    command = [sys.executable, "-P", "-m", "baton.probe", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert (result.returncode, result.stderr.count("\n")) in [(0, 0), (1, 1)], result
    return result.stderr


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/live" else 503)
        self.end_headers()


def test_a_frontend_is_healthy_only_while_it_answers_200():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert run_probe(f"{url}/live") == ""
        assert f"{url}/health is not healthy: it answers 503" in run_probe(f"{url}/health")
        server.shutdown()
    assert "refused" in run_probe(f"{url}/live")


def test_a_grpc_service_is_healthy_only_while_it_says_so():
    server, checks = grpc.server(ThreadPoolExecutor(1)), health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        assert run_probe(address) == ""
        checks.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        assert run_probe(address) == f"{address} is not healthy: it answers NOT_SERVING\n"
    finally:
        server.stop(None).wait()
    assert "refused" in run_probe(address)


def test_a_frontend_with_a_certificate_is_asked_over_https(tmp_path):
    _, cert_file, key_file = Authority(tmp_path / "ca").issue("frontend", "127.0.0.9").values()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert_file, key_file)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        target = f"127.0.0.1:{server.server_port}/live"
        assert run_probe(f"https://{target}") == ""
        assert run_probe(f"http://{target}", ssl_certfile=cert_file) == ""
        server.shutdown()


async def test_a_service_under_mutual_tls_is_asked_with_its_own_settings(tmp_path):
    files = Authority(tmp_path / "ca").issue("worker", "127.0.0.9")  # Not the probe's address.
    for own in {"cluster_secret": SECRET}, files:
        server, port = bind_server("127.0.0.1", 0, Trust.of(TrustSection(**own)))
        async with run_server(server):
            check = partial(asyncio.to_thread, run_probe, f"127.0.0.1:{port}")
            assert await check(**own) == ""
            assert "is not healthy" in await check(cluster_secret=OTHER_SECRET)


def test_a_frozen_service_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert probe.check_http(f"http://{address}/health") == "timed out"
        assert "deadline" in probe.check_grpc(address).lower()


@pytest.mark.parametrize("arguments", [[], ["7000x"], ["ftp://127.0.0.1:1"], ["a:1", "b:2"]])
def test_a_wrong_target_is_explained(arguments):
    assert "give one target" in run_probe(*arguments)
