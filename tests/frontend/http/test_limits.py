"""Input past each limit, sent to a real frontend whose memory is capped."""

import json
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support import models
from support.processes import await_rest, started, workers
from support.waiting import PATIENCE_S, wait_for

CONTEXT = 131_072
HEADROOM_BYTES = 700 << 20
JSON = {"content-type": "application/json"}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 10, "ignore_eos": True, "stream": True}
RUNAWAY = (
    "{% if messages[0].content == 'spin' %}"
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% elif messages[0].content == 'grow' %}{{ 'x' * 10**10 }}{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Where one decode worker with a long context has registered."""
    folder = tmp_path_factory.mktemp("discovery")
    model = tmp_path_factory.mktemp("model") / "long"
    models.copy(tiny_model, model)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    flags = [
        "--engine",
        "mock",
        "--mock-speedup",
        "1000",
        "--kv-transport",
        "tcp",
        "--max-num-seqs",
        "2000",
    ]
    with started("decode-worker", "--model", model, "--discovery-dir", folder, *flags):
        yield folder


@contextmanager
def capped_frontend(folder, *flags):
    # Each of malloc's arenas reserves 64 MiB of addresses, which is not what is being capped.
    options = {"env": os.environ | {"MALLOC_ARENA_MAX": "1", "RAYON_NUM_THREADS": "2"}}
    with started("frontend", "--discovery-dir", folder, "--port", 0, *flags, **options) as process:
        url = process.await_log(r"listening on (http://[^,\s]+)")[1]
        with httpx.Client(base_url=url, timeout=PATIENCE_S) as http:
            wait_for(lambda: http.get("/health").is_success)
            own = psutil.Process(process.pid)
            own.rlimit(psutil.RLIMIT_AS, [own.memory_info().vms + HEADROOM_BYTES] * 2)
            yield SimpleNamespace(http=http, process=own)
            await_rest(http)
            assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
            assert "Traceback" not in process.log


@pytest.fixture(scope="module")
def frontend(folder):
    with capped_frontend(folder, "--chat-template", RUNAWAY + models.TEMPLATE) as frontend:
        yield frontend


@pytest.fixture(scope="module")
def impatient(folder):
    with capped_frontend(folder, "--client-timeout", 1) as frontend:
        yield frontend


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def connect(http, data=b""):
    connection = socket.socket()
    connection.settimeout(PATIENCE_S)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((http.base_url.host, http.base_url.port))
    connection.sendall(data)
    return connection


def posting(body):
    body = json.dumps(body).encode()
    return POST + b"Content-Length: %d\r\n\r\n" % len(body) + body


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def error_of(connection):
    with answer(connection) as response:
        assert response.headers["x-request-id"]
        return response.status, json.load(response)["error"]["message"]


def chat(*contents):
    return json.dumps({"messages": [{"role": "user", "content": each} for each in contents]})


BODIES = {
    "size": (lambda: " " * (17 << 20), 413, "16 MiB"),
    "values": (lambda: '{"x":[' + "[]," * 5_000_000 + "[]]}", 413, "2,000,000"),
    "nesting": (lambda: '{"x":' + "[" * 500_000, 400, "200 levels"),
    "syntax": (lambda: "{", 400, "not valid JSON in UTF-8: EOF"),
    "messages": (lambda: chat(*["a"] * 20_001), 400, "20000"),
    "n": (lambda: chat("a")[:-1] + ',"n":1000000000}', 400, "128"),
    "stops": (lambda: chat("a")[:-1] + f',"stop":{json.dumps(["a"] * 65)}}}', 400, "64"),
    "stop length": (lambda: chat("a")[:-1] + f',"stop":"{"a" * 1025}"}}', 400, "1024"),
    "prompt": (lambda: chat("q" * 1_100_000), 400, "at least"),
    "huge prompt": (lambda: chat("q" * 16_000_000), 400, "--max-model-len"),
    "template time": (lambda: chat("spin"), 400, "past the limit of"),
    "template size": (lambda: chat("grow"), 400, "characters"),
}


@pytest.mark.parametrize("limit", BODIES)
def test_a_body_past_a_limit_is_refused_under_a_memory_cap(frontend, limit):
    make, status, words = BODIES[limit]
    response = frontend.http.post("/v1/chat/completions", content=make(), headers=JSON)
    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True)


HEADS = {
    "one long header": (POST + b"Cookie: " + b"a" * 40_000 + b"\r\n\r\n", 431),
    "an endless header": (POST + b"Cookie: " + b"a" * 5_000_000, 431),
    "an endless URL": (b"GET /" + b"a" * 5_000_000, 431),
    "many headers": (POST + b"a: b\r\n" * 200 + b"\r\n", 431),
    "an endless trailer": (
        POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\na: " + b"a" * 10**6,
        431,
    ),
    "a length alone": (POST + b"Content-Length: 99999999999\r\n\r\n", 413),
    "garbage": (bytes(range(256)), 400),
}


@pytest.mark.parametrize("case", HEADS)
def test_a_head_past_a_limit_is_refused_under_a_memory_cap(frontend, case):
    data, status = HEADS[case]
    with connect(frontend.http, data) as connection:
        assert error_of(connection)[0] == status


def test_what_users_really_send_is_within_the_limits(frontend):
    schema = json.loads("[" * 100 + "]" * 100)
    body = json.loads(chat(*["the runner " * 5] * 2000)) | {"x": schema, "stop": ["a"] * 64}
    response = frontend.http.post("/admin/route", json=body, headers={"cookie": "a" * 30_000})
    assert response.status_code == 200


def test_many_large_bodies_at_once_are_refused_and_small_ones_go_on(frontend):
    nearly_all = POST + b"Content-Length: 16000001\r\n\r\n" + b" " * 16_000_000
    with ExitStack() as stack:  # Together, they are more than the cap.
        held = [stack.enter_context(connect(frontend.http, nearly_all)) for _ in range(60)]
        assert error_of(held[-1])[0] == 429
        assert frontend.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
    padded = '{"prompt": "a"}' + " " * 16_000_000
    wait_for(lambda: frontend.http.post("/v1/completions", content=padded, headers=JSON).is_success)


def test_many_bodies_that_grow_when_parsed_fit_under_the_cap(frontend):
    body = chat("q" * 1_100_000)[:-1] + ',"x":[' + "[]," * 990_000 + "[]]}"

    def send(_):
        return frontend.http.post("/v1/chat/completions", content=body, headers=JSON)

    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(send, range(16)))
    assert {r.json()["error"]["code"] for r in responses} <= {
        "overloaded",
        "context_length_exceeded",
    }


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ('{"prompt":"', "--max-model-len"),
        ('{"top_k":"', "top_k"),
        ('{"best_of":2,"x":"', "supported"),
    ],
)
def test_refused_bodies_are_let_go_at_once(frontend, start, words):
    body = f'{start}🙂{"q" * 16_000_000}"}}'.encode()  # With the emoji, four bytes for each.
    for _ in range(12):
        assert words in frontend.http.post("/v1/completions", content=body, headers=JSON).text


@pytest.mark.parametrize("start", [POST + b"Cookie: ", POST + b"Content-Length: 99999\r\n\r\n"])
def test_a_request_that_trickles_in_gets_a_408(impatient, start):
    with connect(impatient.http, start) as connection:

        def is_answered():
            connection.sendall(b" ")
            with suppress(BlockingIOError):
                return connection.recv(1, socket.MSG_PEEK)

        connection.setblocking(False)
        wait_for(is_answered)
        connection.settimeout(PATIENCE_S)
        status, message = error_of(connection)
    assert (status, "--client-timeout" in message) == (408, True)


def test_a_silent_connection_is_closed_but_a_long_reply_is_not(impatient):
    with impatient.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        lines = response.iter_lines()
        for _ in range(2):
            with connect(impatient.http) as silent:
                silent.setblocking(False)
                while next(lines) is not None:
                    with suppress(BlockingIOError):
                        assert silent.recv(1) == b""
                        break


def test_a_client_that_stops_reading_is_cut_off_and_its_request_cancelled(impatient):
    http = impatient.http
    with connect(http, posting(ENDLESS)) as stalled, answer(stalled) as response:
        record = f"/admin/requests/{response.headers['x-request-id']}"

        def others_are_served_until_it_ends():
            assert http.post("/v1/completions", json={"prompt": "b"}).status_code == 200
            return http.get(record).json()["outcome"] != "running"

        wait_for(others_are_served_until_it_ends)
        assert http.get(record).json()["outcome"] == "cancelled"
        await_rest(http)


def test_requests_sent_without_waiting_are_not_queued(frontend):
    requests = b"GET /live HTTP/1.1\r\nHost: a\r\n\r\n" * 1000
    with connect(frontend.http, requests) as connection, answer(connection) as response:
        assert (response.status, response.headers["connection"]) == (200, "close")


@pytest.mark.usefixtures("many_descriptors")
def test_a_flood_of_connections_shuts_out_neither_probes_nor_users(folder):
    with capped_frontend(folder, "--max-connections", 3) as frontend, ExitStack() as stack:
        http, before = frontend.http, frontend.process.num_fds()
        streams = [stack.enter_context(connect(http, posting(ENDLESS))) for _ in range(3)]
        replies = [stack.enter_context(answer(each)) for each in streams]
        assert [reply.status for reply in replies] == [200] * 3
        for index in range(1500):
            stack.enter_context(connect(http, POST * (index % 2)))
        assert http.get("/live").status_code == 200
        wait_for(lambda: frontend.process.num_fds() <= before + 3 + 256, patience_s=10)

        refused = http.post("/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "--max-connections" in refused.json()["error"]["message"]
        assert workers(http)[0]["state"] == "ready"
        assert all(reply.read(100_000) for reply in replies)
        replies[0].close()
        streams[0].close()
        wait_for(lambda: http.post("/v1/completions", json={"prompt": "a"}).is_success)


@pytest.mark.usefixtures("many_descriptors")
def test_over_a_thousand_streams_are_served_by_default(frontend):
    request = posting(ENDLESS | {"max_tokens": 4})
    with ExitStack() as stack:
        streams = [stack.enter_context(connect(frontend.http, request[:-1])) for _ in range(1100)]
        for stream in streams:
            stream.sendall(request[-1:])
        assert all(answer(stream).read().endswith(b"[DONE]\n\n") for stream in streams)
