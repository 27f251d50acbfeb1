"""Runs real engines, workers and frontends on the test's own event loop."""

import itertools
import random
import secrets
import threading
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass

import httpx
import pytest

from baton.engine.loading.loader import load_engine
from baton.frontend.cluster.link import WorkerLink
from baton.kvtransfer.ucx_setup import installed_runtimes
from baton.runtime.requests import PromptReport, Request, Route, Sampling
from baton.runtime.rpc.client import open_channel
from baton.runtime.rpc.trust import Trust
from baton.runtime.rpc.wire import start_to_wire
from baton.runtime.settings.cluster import DiscoverySection, TrustSection
from baton.runtime.settings.commands import FrontendSettings, KvWorkerSettings
from baton.runtime.tasks import in_background
from baton.wiring.connections import open_discovery
from baton.wiring.frontend import prepare_frontend
from baton.wiring.worker import prepare_worker
from support.models import VOCAB_SIZE
from support.waiting import PATIENCE_S, until

needs_ucx = pytest.mark.skipif(not installed_runtimes(), reason="NIXL has no wheel for here")
TRANSPORTS = ["tcp", pytest.param("ucx", marks=needs_ucx)]


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def request(prompt, max_tokens=8, cache_salt="", **sampling):
    sampling = Sampling(**{"temperature": 0} | sampling)
    return Request(secrets.token_hex(4), prompt, sampling, max_tokens, cache_salt=cache_salt)


def settings_for(model, **changes):
    fast = {"engine": "mock", "mock_speedup": 100, "kv_transport": "tcp", "threads": 1}
    return KvWorkerSettings(model=str(model), **fast | changes)


@dataclass
class Answer:
    tokens: list[int]
    prompt: PromptReport
    proposed: int
    accepted: int
    finish_reason: str | None
    scores: list[tuple]
    prompt_scores: list[tuple]

    @property
    def reply(self):
        """All that must not depend on how the request was served."""
        return self.tokens, self.finish_reason, self.scores, self.prompt_scores


def _answer(outputs):
    def plain(scores):
        return [(logprob, list(tokens), list(logprobs)) for logprob, tokens, logprobs in scores]

    tokens = [token for output in outputs for token in output.tokens]
    guesses = sum(each.proposed for each in outputs), sum(each.accepted for each in outputs)
    scored = [each.scores for each in outputs if each.scores]
    scores = plain(score for each in scored for score in each.tokens)
    prompt_scores = plain(score for each in scored for score in each.prompt)
    ending = outputs[-1].finish_reason
    return Answer(tokens, outputs[0].prompt, *guesses, ending, scores, prompt_scores)


@asynccontextmanager
async def running_engine(model, **settings):
    engine = load_engine(settings_for(model, **settings), lambda _: None).engine
    async with in_background(engine.run()):
        yield engine


async def generate(engine, request):
    outputs = []
    await engine.generate(request, outputs.append)
    return _answer(outputs)


def hold_step(engine, released, hangs=False):
    """Blocks the step thread until the event is set. Unless it `hangs`, that counts as progress."""
    for _ in range(5 * PATIENCE_S):
        if released.wait(0.2):
            return
        engine.step_thread._num_steps += not hangs
    raise AssertionError("the test never released the step")


@contextmanager
def steps_held(*engines, after=0):
    """Each engine ends only `after` steps within the block, so its requests overlap for certain."""
    released = threading.Event()

    def held(engine, run):
        numbers = itertools.count()

        def run_held(step):
            if next(numbers) >= after:
                hold_step(engine, released)
            return run(step)

        return run_held

    for engine in engines:
        engine.step_thread.backend.run = held(engine, engine.step_thread.backend.run)
    try:
        yield
    finally:
        released.set()


async def undisturbed(model, request, **settings):
    """The reference tokens for a request, from a single new engine with no faults."""
    async with running_engine(model, **settings) as engine:
        return (await generate(engine, request)).tokens


def running_worker(model, role, folder, **settings):
    return prepare_worker(settings_for(model, discovery_dir=folder, **settings), role)


def etcd_discovery(endpoints, **options):
    """Opens the etcd back end. `options` are its settings without their `etcd_` prefix."""
    options = {f"etcd_{name}": value for name, value in options.items()}
    return open_discovery(DiscoverySection(etcd_endpoints=list(endpoints), **options))


def member_channel(address):
    """Opens a gRPC channel with the credentials of a service that has default settings."""
    return open_channel(address, Trust.of(TrustSection()))


async def send_request(decode, request, prefill=None, holder=None, yield_ms=0):
    """Send one request to a worker as a frontend does. Workers are given by their cards."""
    route = Route(prefill and prefill.peer, holder and holder.peer, yield_ms=yield_ms)
    message = start_to_wire(request, route)
    async with member_channel(decode.address) as channel:
        with closing(WorkerLink(channel, decode)) as link:
            async with in_background(link.run()):
                with link.start(message, request.max_seq_len, lambda output: [output]) as stream:
                    outputs = await stream.read()
                    while not outputs[-1].finish_reason:
                        outputs += await stream.read()
    return _answer(outputs)


async def at_rest(*workers):
    def is_clean(load):
        return load.used_blocks == load.running == load.waiting == load.quarantined_blocks == 0

    await until(lambda: all(is_clean(worker.engine.load()) for worker in workers))


@asynccontextmanager
async def running_frontend(folder, **settings):
    async with (
        prepare_frontend(FrontendSettings(discovery_dir=folder, http_port=0, **settings)) as url,
        # Loading the CA certificates would take longer than most tests.
        httpx.AsyncClient(base_url=url, timeout=60, verify=url.startswith("https")) as http,
    ):
        yield http


async def workers_in_state(http, state, count):
    async def listed():
        workers = (await http.get("/admin/cluster")).json()["workers"]
        found = [worker for worker in workers if worker["state"] == state]
        return len(found) == count and [found]

    return (await until(listed))[0]


@asynccontextmanager
async def running_cluster(model, folder, *workers, **frontend_settings):
    """Each worker is a role, or a role and its settings. Yields an HTTP client and the workers."""
    async with AsyncExitStack() as stack:
        started = []
        for worker in workers:
            role, settings = (worker, {}) if isinstance(worker, str) else worker
            worker = running_worker(model, role, folder, **settings)
            started.append(await stack.enter_async_context(worker))
        http = await stack.enter_async_context(running_frontend(folder, **frontend_settings))
        await workers_in_state(http, "ready", len(workers))
        yield http, *started


async def is_idle(http):
    """Whether the frontend's router counts no request on any worker."""
    # A plan shows the load of the worker that computes. Only the second prompt can be handed off.
    bodies = ({"prompt": prompt, "max_tokens": 1} for prompt in ("a", random_prompt(17, seed=-1)))
    plans = [(await http.post("/admin/route", json=body)).json() for body in bodies]
    return not any(candidate["requests"] for plan in plans for candidate in plan["candidates"])


async def complete(http, prompt, **fields):
    """Sends a completion request. Returns the reply and the frontend's record of the request."""
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
    response = await http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    record = await http.get(f"/admin/requests/{response.headers['x-request-id']}")
    return response.json(), record.json()
