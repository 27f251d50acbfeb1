"""HTTPS, keys and draining, in real processes."""

import json
import os
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from baton.frontend.http.tls import load_tls
from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import FrontendSettings
from support.processes import BATON, refusal, serving, started
from support.waiting import PATIENCE_S, wait_for

MOCK = "--engine", "mock", "--kv-transport", "tcp"
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
HOUR = 3600


def certify(folder, name, passphrase=None):
    """A self-signed certificate for 127.0.0.1, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1)
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, lock = serialization.Encoding.PEM, serialization.NoEncryption()
    lock = serialization.BestAvailableEncryption(passphrase) if passphrase else lock
    files = folder / f"{name}.crt", folder / f"{name}.key"
    files[0].write_bytes(certificate.public_bytes(pem))
    files[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    return files


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        (None, "a.key", "needs its certificate"),
        ("none.crt", "a.key", "cannot read --ssl-certfile"),
        ("a.crt", ".", "cannot read --ssl-keyfile"),
        ("a.key", "a.crt", "holds no PEM certificate"),
        ("a.crt", None, "no usable PEM key"),
        ("a.crt", "locked.key", "has a passphrase"),
        ("a.crt", "b.key", "mismatch"),
    ],
)
def test_bad_tls_files_are_named(tmp_path, certificate, key, message):
    certify(tmp_path, "a"), certify(tmp_path, "b"), certify(tmp_path, "locked", b"secret")
    paths = [name and tmp_path / name for name in (certificate, key)]
    with pytest.raises(SettingsError, match=message):
        load_tls(FrontendSettings(ssl_certfile=paths[0], ssl_keyfile=paths[1]))


@pytest.mark.parametrize("command", ["serve", "frontend"])
def test_a_missing_certificate_is_one_line(command, tmp_path):
    assert "--ssl-certfile" in refusal(command, "--port", 0, "--ssl-certfile", tmp_path / "none")


def test_serve_with_tls_and_a_key_prints_a_line_that_works_and_never_the_key(tiny_model, tmp_path):
    certificate, key = certify(tmp_path, "a")
    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--api-key", "hunter2,hunter3"
    quick = "--prefill", 0, "--mock-speedup", 100, "--log-level", "debug", "--port", 0
    with started("serve", tiny_model, *MOCK, *flags, *quick) as process:
        line, url = process.await_log(r"(curl (https://[^/]+).*)\n").groups()
        printed = subprocess.run(line, shell=True, capture_output=True, timeout=PATIENCE_S).stdout
        assert json.loads(printed)["object"] == "chat.completion"

        trust = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=url, verify=trust) as http:
            assert http.get("/v1/models", headers={"x-api-key": "hunter3"}).status_code == 200
            assert http.get("/v1/models", headers={"x-api-key": "hunter4"}).status_code == 401
            assert http.get("/openapi.json").json()["paths"]["/v1/models"]["get"]["security"]
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url.replace('https', 'http')}/live")

        bench = [BATON, "bench", "--url", url, "--requests", "2", "--input-length", "8"]
        environ = os.environ | {"OPENAI_API_KEY": "hunter3", "SSL_CERT_FILE": str(certificate)}
        subprocess.run(bench, env=environ, check=True, timeout=PATIENCE_S)

        for child in psutil.Process(process.pid).children():
            assert "hunter" not in str(child.cmdline())
            assert ("hunter" in str(child.environ())) == ("frontend" in child.cmdline())
        assert "hunter" not in process.log
        assert "Traceback" not in process.log


def test_handshakes_that_never_end_do_not_shut_out_probes(tmp_path):
    certificate, key = certify(tmp_path, "a")
    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--max-connections", 1
    where = "--discovery-dir", tmp_path / "workers", "--port", 0
    with started("frontend", *flags, *where) as process, ExitStack() as stack:
        url = httpx.URL(process.await_log(r"listening on (https://[^,\s]+)")[1])
        for _ in range(600):
            stack.enter_context(socket.create_connection((url.host, url.port)))
        trust = ssl.create_default_context(cafile=certificate)
        assert httpx.get(url.join("/live"), verify=trust, timeout=PATIENCE_S).status_code == 200
        assert psutil.Process(process.pid).num_fds() < 400
        process.popen.terminate()
        assert process.popen.wait(PATIENCE_S) == 0
        assert "Traceback" not in process.log


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Where a worker has registered, on which a long reply takes many seconds."""
    folder = tmp_path_factory.mktemp("discovery")
    with started("decode-worker", "--model", tiny_model, "--discovery-dir", folder, *MOCK):
        yield folder


@contextmanager
def frontend(folder, drain_timeout=HOUR):
    flags = "--discovery-dir", folder, "--port", 0, "--drain-timeout", drain_timeout
    with started("frontend", *flags) as process:
        url = process.await_log(r"listening on (http://[^,\s]+)")[1]
        with httpx.Client(base_url=url, timeout=PATIENCE_S) as http:
            wait_for(lambda: http.get("/health").is_success)
            yield process, http
            assert process.popen.wait(PATIENCE_S) == 0
        assert "Traceback" not in process.log


def begin_draining(process, http):
    process.popen.terminate()
    wait_for(lambda: http.get("/health").json()["status"] == "draining")


def last_event(response):
    return response.read().split(b"\n\n")[-2]


def is_closed(http):
    try:
        http.get("/live")
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)


def test_an_idle_frontend_exits_without_waiting_for_open_connections(folder):
    with frontend(folder) as (process, _):
        process.popen.terminate()
        assert process.popen.wait(PATIENCE_S) == 0


def test_a_draining_frontend_is_unready_takes_late_requests_and_finishes_them(folder):
    with frontend(folder) as (process, http):
        with http.stream("POST", "/v1/completions", json=LONG):
            begin_draining(process, http)
            assert httpx.get(f"{http.base_url}/health").status_code == 503
            request = http.build_request("POST", "/v1/completions", json=LONG | {"max_tokens": 200})
            late = http.send(request, stream=True)
            assert (late.status_code, late.headers["connection"]) == (200, "close")
        wait_for(lambda: is_closed(http))
        assert process.popen.poll() is None
        assert last_event(late) == b"data: [DONE]"


@pytest.mark.parametrize("then", [signal.SIGTERM, signal.SIGINT, None])
def test_a_second_signal_or_the_timeout_ends_a_drain_with_an_error_event(folder, then):
    with (
        frontend(folder, HOUR if then else 0.2) as (process, http),
        http.stream("POST", "/v1/completions", json=LONG) as response,
    ):
        if then:
            begin_draining(process, http)
        process.popen.send_signal(then or signal.SIGTERM)
        assert b"the frontend is stopping" in last_event(response)


@pytest.mark.slow
def test_serve_finishes_its_streams_on_sigterm(tiny_model):
    with serving(tiny_model, *MOCK, "--prefill", 0, "--drain-timeout", HOUR) as (process, http):
        children = psutil.Process(process.pid).children()
        with http.stream("POST", "/v1/completions", json=LONG | {"max_tokens": 200}) as response:
            begin_draining(process, http)
            assert last_event(response) == b"data: [DONE]"
        assert process.popen.wait(PATIENCE_S) == 0
        assert not any(child.is_running() for child in children)
        assert "Traceback" not in process.log
