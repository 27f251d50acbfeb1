import asyncio
import json
import resource
import shutil
import ssl
import subprocess
from contextlib import asynccontextmanager

import pytest

from baton.planner.bench import preflight
from baton.planner.bench.client import BenchRequest, BenchServer, RequestResult
from baton.planner.bench.datasets import (
    TOKEN_IDS,
    PromptGenerator,
    poisson_arrivals,
    recorded_arrivals,
)
from baton.planner.bench.goodput import GoodputTargets, IdleLatency
from baton.planner.bench.load import Measurement, closed_loop, measure, open_loop
from baton.planner.bench.report import Failure, report
from baton.planner.bench.sse import EventReader
from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.traffic_trace import RecordedRequest

OK = b"HTTP/1.1 200 OK\r\n\r\n"
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
DONE = b"data: [DONE]\n\n"


@asynccontextmanager
async def scripted(answer, tls=None):
    """A server that gives each request `await answer(body)` as its raw reply."""

    async def serve(reader, writer):
        try:
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0] or 0)
            writer.write(await answer(json.loads(await reader.readexactly(length) or "{}")))
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls, backlog=2048) as server:
        yield f"http{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def always(reply):
    async def answer(body):
        return reply

    return answer


@pytest.mark.parametrize(
    ("raw", "error"),
    [
        (OK + TOKEN + DONE, None),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + TOKEN + DONE, None),
        (OK + b'data:{"choices": [{"text": "", "finish_reason": "stop"}]}\r\n\r\n', None),
        (OK + TOKEN, "the stream was cut short"),
        (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", "the stream was cut short"),
        (OK + TOKEN + b'data: {"error": {"message": "gone"}}\n\n' + DONE, "error event: gone"),
        (OK + b'error: {"message": "not UTF-8"}\n\n' + DONE, "error event: not UTF-8"),
        (OK + b"data: {]\n\n" + DONE, "an event is not a completion chunk"),
        (OK + DONE, "the stream held no tokens"),
        (OK + b'{"choices": []}', "the reply is not an event stream"),
        (b'HTTP/1.1 401 No\r\n\r\n{"error": "bad key hunter2"}', "HTTP 401: bad key ***"),
        (b"HTTP/1.1 502 No\r\n\r\n<html>", "HTTP 502: Bad Gateway"),
        (b"SSH-2.0\r\n", "the reply is not HTTP"),
        (b"", "the connection closed before any reply"),
    ],
)
async def test_every_way_to_fail_is_a_reply_with_its_cause(raw, error):
    async with scripted(always(raw)) as url:
        measured = await measure(
            BenchServer(url, api_key="hunter2"), closed_loop([BenchRequest("a", 1)] * 3, 2)
        )
    assert [reply.error for reply in measured.replies] == [error] * 3
    assert measured.output_tokens_per_s == (0 if error else 3 / measured.duration_s)


async def test_a_silent_server_times_out_and_fails_the_later_turns_too():
    released = asyncio.Event()

    async def answer(body):
        await released.wait()
        return b""

    async with scripted(answer) as url:
        measured = await measure(
            BenchServer(url, timeout_s=0.05), closed_loop([[BenchRequest("a", 1)] * 2], 1)
        )
        released.set()
    assert [r.error for r in measured.replies] == [
        "timed out after 0.05 s",
        "an earlier turn failed",
    ]


async def test_a_short_reply_cannot_pass_for_equal_work():
    async with scripted(always(OK + TOKEN + DONE)) as url:
        measured = await measure(BenchServer(url), closed_loop([BenchRequest([1], 2)], 1))
    with pytest.raises(Unavailable, match="1 of 2 tokens"):
        measured.checked()


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_events_read_the_same_however_they_are_cut(size):
    deltas = [{"role": "assistant", "content": ""}, {"content": "é"}, {"content": "🙂"}, {}]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events.append({"choices": [], "usage": {"completion_tokens": 3}})
    lines = (f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events)
    raw, reader = f": ping\n\n{''.join(lines)}".encode(), EventReader()
    for start in range(0, len(raw), size):
        reader.feed(raw[start : start + size])
    assert (reader.texts, len(reader.token_times_s)) == (["é", "🙂"], 2)
    assert (reader.usage.completion_tokens, reader.error) == (3, None)


async def test_later_turns_carry_the_replies_and_extra_fields_win():
    bodies = []

    async def answer(body):
        bodies.append(body)
        return OK + TOKEN * len(bodies) + DONE

    workload = closed_loop([[BenchRequest("x", 1), BenchRequest("y", 1), BenchRequest("z", 1)]], 1)
    async with scripted(answer) as url:
        await measure(BenchServer(url, extra_body={"temperature": 1, "ignore_eos": None}), workload)
        await measure(BenchServer(url, chat=True), workload)
    assert [body["prompt"] for body in bodies[:3]] == ["x", "xay", "xayaaz"]
    assert (bodies[0]["temperature"], "ignore_eos" in bodies[0]) == (1, False)
    assert bodies[4]["messages"] == [
        {"role": "user", "content": "x"},
        {"role": "assistant", "content": "aaaa"},
        {"role": "user", "content": "y"},
    ]


async def test_a_closed_loop_holds_its_concurrency():
    together, open_now, most = asyncio.Barrier(3), 0, 0

    async def answer(body):
        nonlocal open_now, most
        most = max(most, open_now := open_now + 1)
        await together.wait()
        open_now -= 1
        return OK + TOKEN + DONE

    async with scripted(answer) as url:
        (await measure(BenchServer(url), closed_loop([BenchRequest("a", 1)] * 9, 3))).checked()
    assert most == 3


async def test_an_open_loop_holds_a_thousand_streams_and_sends_none_early():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    together, times_s = asyncio.Barrier(1000), [n / 5000 for n in range(1000)]

    async def answer(body):
        await together.wait()
        return OK + TOKEN + DONE

    # Both ends are in this process, so it needs twice the streams that it asks room for.
    workload = open_loop([BenchRequest("a", 1)] * 1000 + [[]] * 1000, times_s + [0] * 1000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        async with scripted(answer) as url:
            measured = (await measure(BenchServer(url, timeout_s=60), workload)).checked()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(r.sent_s >= due_s for r, due_s in zip(measured.replies, times_s, strict=True))


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
async def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    )
    await asyncio.to_thread(subprocess.run, command.split(), cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    workload = closed_loop([BenchRequest("a", 1)], 1)
    async with scripted(always(OK + TOKEN + DONE), tls) as url:
        assert "TLS: self" in (await measure(BenchServer(url), workload)).replies[0].error
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        (await measure(BenchServer(url), workload)).checked()


async def test_one_stray_failure_does_not_stop_a_run_from_starting():
    replies = [OK + TOKEN + DONE, b"HTTP/1.1 500 No\r\n\r\n"]

    async def answer(body):
        return replies.pop()

    async with scripted(answer) as url:
        await preflight.warm_up(BenchServer(url), PromptGenerator(TOKEN_IDS, 0), models=[])
    assert not replies


def test_one_listed_model_is_taken_and_several_need_a_choice():
    target = BenchServer("http://me:hunter2@127.0.0.1:1")
    assert preflight.choose_model(target, ["a"]).model == "a"
    with pytest.raises(SettingsError, match=r"^http://127\.0\.0\.1:1 serves a, b; choose"):
        preflight.choose_model(target, ["a", "b"])


def test_figures_follow_from_the_replies_and_failures_are_never_good():
    def reply(*times_s, error=None):
        return RequestResult(0, 3, times_s, times_s[-1], 100, 25, output_tokens=3, error=error)

    replies = [reply(0.1, 0.11, 0.12), reply(0.3, 0.31, 0.32), reply(0.1, 0.11, 0.2)]
    errors = ["HTTP 500: 1 over", "HTTP 400: 7 over", "HTTP 400: 12 over: by far"]
    replies += [reply(0.01, 0.02, error=error) for error in errors]
    figures = report(Measurement(replies, duration_s=2), GoodputTargets(ttft_ms=200, itl_ms=20))
    assert (figures.requests, figures.good, figures.goodput) == (6, 1, 0.5)
    assert (figures.output_tokens_per_s, figures.hit_rate) == (4.5, 0.25)
    assert (figures.ttft_ms.mean, figures.ttft_ms.p50) == pytest.approx((500 / 3, 100))
    assert (figures.itl_ms.max, figures.mean_itl_ms.max) == pytest.approx((90, 50))
    assert figures.failures == [Failure("HTTP 400: 7 over", 2), Failure("HTTP 500: 1 over", 1)]


def test_default_targets_are_five_times_the_idle_figure_at_each_length():
    targets = GoodputTargets(idle=[IdleLatency(100, 10, 2), IdleLatency(300, 30, 4)])
    assert [targets.ttft_ms_at(n) for n in (50, 200, 600)] == [50, 100, 300]
    assert [targets.itl_ms_at(n) for n in (50, 200, 600)] == [10, 15, 20]


def test_traced_prompts_share_what_their_hashes_say():
    shapes = [(3000, 1100, [1, 2]), (4000, 1300, [1, 2, 3]), (7000, 600, [1, 4])]
    trace = [
        RecordedRequest(timestamp=ms, input_length=length, output_length=0, hash_ids=ids)
        for ms, length, ids in shapes
    ]
    dataset = PromptGenerator(TOKEN_IDS, seed=0).from_traffic_trace(trace)
    a, b, c = (request.prompt for (request,) in dataset.conversations)
    assert [len(a), len(b), len(c)] == [1100, 1300, 600]
    assert (a[:1024], a[:512]) == (b[:1024], c[:512])
    assert a[1024:1040] != b[1024:1040]
    assert a[512:528] != c[512:528]
    assert recorded_arrivals(trace, speedup=2) == [0, 0.5, 2]
    assert (
        dataset
        == PromptGenerator(TOKEN_IDS, 0).from_traffic_trace(trace)
        != PromptGenerator(TOKEN_IDS, 1).from_traffic_trace(trace)
    )


def test_poisson_arrivals_keep_their_rate():
    assert poisson_arrivals(10_001, rate=50, seed=0)[-1] == pytest.approx(200, rel=0.03)
