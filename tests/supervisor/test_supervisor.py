"""`baton serve` replaces children that freeze, hang or drain, and no others."""

import json
import time
from contextlib import suppress

import httpx
import psutil
import pytest

from support.processes import serving, started, workers
from support.waiting import wait_for

MOCK = "--engine=mock", "--kv-transport=tcp", "--prefill=0"
BODY = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "temperature": 0}
# Loaded by every child. A file named after its pid makes it hang in the way that the file says.
HANGING = """
import os, pathlib, sys, threading

def hang_if(way):
    order = pathlib.Path(FOLDER, str(os.getpid()))
    if order.exists() and order.read_text() == way:
        threading.Event().wait()

if "decode-worker" in sys.orig_argv:
    from baton.engine.mock import MockBackend
    from baton.engine.step_thread import StepThread

    step, submit = MockBackend.run, StepThread.run
    MockBackend.run = lambda *given: hang_if("engine") or step(*given)
    StepThread.run = lambda *given: hang_if("loop") or submit(*given)
"""


@pytest.fixture
def short_timeouts(overrides):
    """The watchdog counts only the time for which a child is stopped or stalled, not slow."""
    overrides.set("baton.supervisor.watchdog.FROZEN_S", 1.0)
    overrides.set("baton.supervisor.watchdog.HUNG_S", 3.0)


@pytest.fixture(params=["short", pytest.param("real", marks=pytest.mark.slow)])
def short_and_real_timeouts(request):
    if request.param == "short":
        request.getfixturevalue("short_timeouts")


def text_of(response):
    events = [json.loads(line[6:]) for line in response.iter_lines() if line[:7] == "data: {"]
    assert not [event for event in events if "error" in event]
    return "".join(event["choices"][0]["text"] for event in events)


def streaming(http, **fields):
    return http.stream("POST", "/v1/completions", json=BODY | {"stream": True} | fields)


def undisturbed(http, **fields):
    return http.post("/v1/completions", json=BODY | fields).json()["choices"][0]["text"]


def child_of(process, command):
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if command in child.cmdline():
                return child
    return None


def is_healthy(http):
    with suppress(httpx.TransportError):
        return http.get("/health", timeout=1).is_success
    return False


@pytest.mark.usefixtures("short_and_real_timeouts")
def test_a_frozen_worker_and_a_frozen_frontend_are_replaced_and_named(tiny_model):
    with serving(tiny_model, *MOCK) as (process, http):
        worker, frontend = child_of(process, "decode-worker"), child_of(process, "frontend")
        with streaming(http) as response:
            worker.suspend()
            text = text_of(response)
        assert text == undisturbed(http)
        frontend.suspend()
        with httpx.Client(base_url=http.base_url, timeout=60) as newcomer:
            assert text == undisturbed(newcomer)
        for child in worker, frontend:
            assert f"with pid {child.pid} is killed and replaced" in process.log
            assert not child.is_running()


@pytest.mark.parametrize("way", ["engine", pytest.param("loop", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("short_and_real_timeouts")
def test_a_hung_worker_is_replaced_in_time_for_its_stream(tiny_model, tmp_path, overrides, way):
    overrides.run_in_children(f"FOLDER = {str(tmp_path)!r}{HANGING}")
    with serving(tiny_model, *MOCK) as (process, http):
        (worker,) = workers(http)
        with streaming(http) as response:
            (tmp_path / str(worker["pid"])).write_text(way)
            assert text_of(response) == undisturbed(http)
        assert f"with pid {worker['pid']} is killed and replaced: it" in process.log


@pytest.mark.slow
@pytest.mark.usefixtures("short_timeouts")
def test_a_frozen_rank_is_named_and_its_worker_replaced_before_any_request_comes(tiny_model):
    flags = "--tensor-parallel-size=2", "--kv-transport=tcp", "--prefill=0"
    with serving(tiny_model, *flags) as (process, http):
        (worker,) = workers(http)
        (rank,) = psutil.Process(worker["pid"]).children()
        rank.suspend()
        process.await_log(f"replaced: pid {rank.pid} has been frozen", patience_s=30)
        wait_for(
            lambda: [w for w in workers(http) if w["state"] == "ready" and w["id"] != worker["id"]],
            200,
        )
        assert undisturbed(http, max_tokens=3)


@pytest.mark.slow
@pytest.mark.usefixtures("short_timeouts")
def test_a_worker_that_freezes_as_it_loads_is_replaced(tiny_model):
    with started("serve", tiny_model, *MOCK, "--port=0") as process:
        worker = wait_for(lambda: child_of(process, "decode-worker"))
        worker.suspend()
        process.await_log("Baton is serving", patience_s=60)
        assert f"pid {worker.pid} has been frozen" in process.log


@pytest.mark.slow
def test_suspending_everything_replaces_nothing(tiny_model):
    with serving(tiny_model, *MOCK) as (process, http):
        supervisor = psutil.Process(process.pid)
        children = supervisor.children()
        for each in *children, supervisor:
            each.suspend()
        time.sleep(12)  # Longer than any child may be frozen or silent.
        for each in supervisor, *children:
            each.resume()
        wait_for(lambda: is_healthy(http))
        assert undisturbed(http)
        assert (supervisor.children(), "replaced" in process.log) == (children, False)


def test_a_draining_workers_replacement_starts_first_and_takes_its_reply(tiny_model):
    with serving(tiny_model, *MOCK, "--mock-speedup=0.05") as (process, http):
        (old,) = workers(http)
        with streaming(http, max_tokens=1000) as response:
            record = f"/admin/requests/{response.headers['x-request-id']}"
            psutil.Process(old["pid"]).terminate()
            (handover,) = wait_for(lambda: http.get(record).json()["handovers"])
        assert handover["cause"] == "moved"
        wait_for(lambda: not psutil.pid_exists(old["pid"]))
        assert len(psutil.Process(process.pid).children()) == 2


def test_a_draining_frontends_replacement_starts_first_and_no_client_is_refused(tiny_model):
    with serving(tiny_model, *MOCK) as (process, http):
        old, url = child_of(process, "frontend"), f"{http.base_url}/v1/completions"
        with streaming(http) as response:
            old.terminate()
            process.await_log(f"pid {old.pid} is draining; starting its replacement", 10)
            text = text_of(response)
        while old.is_running():
            assert httpx.post(url, json=BODY | {"max_tokens": 1}, timeout=60).is_success
        assert httpx.post(url, json=BODY, timeout=60).json()["choices"][0]["text"] == text


@pytest.mark.slow
def test_a_new_frontend_records_a_block_under_the_same_id(tiny_model, tmp_path):
    trace = tmp_path / "trace.jsonl"
    with serving(tiny_model, *MOCK, "--record-trace", trace) as (process, http):
        for count in 1, 2:
            body = {"prompt": list(range(3, 23)), "max_tokens": 1}
            httpx.post(f"{http.base_url}/v1/completions", json=body, timeout=60)
            wait_for(lambda count=count: trace.read_text().count("\n") == count)
            (frontend := child_of(process, "frontend")).kill()
            frontend.wait(30)
    first, second = (json.loads(line)["block_ids"] for line in trace.read_text().splitlines())
    assert first == second != []
