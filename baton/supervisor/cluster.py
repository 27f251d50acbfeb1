"""`baton serve`: a frontend and workers on this machine, each a supervised process."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from yarl import URL

from baton.engine.loading.loader import find_decoder
from baton.engine.models.encoder import is_encoder, require_stated_task
from baton.frontend.http.tls import load_tls
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.runtime.drain import Drain
from baton.runtime.errors import SetupError
from baton.runtime.host.local_secret import RUN_VARIABLE, new_secret
from baton.runtime.host.network import is_wildcard, join_address, listen
from baton.runtime.http_client import HttpClient
from baton.runtime.model_files.locate import default_names, find_model, find_tokenizer
from baton.runtime.model_files.text_files import load_text_files
from baton.runtime.settings.commands import (
    FrontendSettings,
    KvWorkerSettings,
    ServeSettings,
    WorkerSettings,
)
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.runtime.tasks import in_background
from baton.supervisor.child import Child
from baton.supervisor.example_call import ExampleRoute, curl_line
from baton.supervisor.placement import place_adapters, place_workers
from baton.task_worker.encoders.loading import examine_encoder

_JOIN_TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    frontend: FrontendSettings
    workers: list[tuple[str, WorkerSettings]]  # Each with its command.
    rank_timeout: float
    url: str
    model_name: str
    example_route: ExampleRoute


def plan_cluster(settings: ServeSettings) -> ClusterPlan:
    """Downloads the model, once for all. What is plainly wrong is refused before that."""
    with listen(settings.host, settings.http_port, "--http-port") as listener:
        port = listener.getsockname()[1]
    scheme = "https" if load_tls(settings) else "http"
    settings = settings.replace(model=settings.model or DEFAULT_MODEL, http_port=port)
    others = [embedding_settings(settings, model) for model in settings.embedding_model]
    for other in others:
        examine_encoder(other)
    if settings.tokenizer:
        settings = settings.replace(tokenizer=str(find_tokenizer(settings.tokenizer).path))
    route = _examine(settings)

    workers: list[tuple[str, WorkerSettings]]
    if settings.uses_external_engine:
        workers = [*place_adapters(settings)]
        shared = settings
    elif route in ("embeddings", "rerank"):
        shared = _fetched(settings, weights=True)
        workers = [("embed-worker", WorkerSettings.take_from(shared))]
    else:
        shared = _fetched(settings, weights=settings.engine != "mock")
        seating = place_workers(shared)
        workers = [*seating.workers]
        if seating.remark:
            print(seating.remark, flush=True)
    workers += [
        ("embed-worker", WorkerSettings.take_from(_fetched(other, weights=True)))
        for other in others
    ]
    if settings.uses_external_engine or settings.chat_template:
        # The frontend has the model from its workers. They can read more kinds of files, and each
        # reads the template when it starts, so that a restarted one brings an edit with it.
        unset = dict.fromkeys(("model", "tokenizer", "revision", "chat_template"))
        shared = shared.replace(served_model_name=(), **unset)
    # The config file is read already, and only the router's part can change.
    # Only the API is for other machines, whatever --host says.
    workers = [(command, own.replace(config=None, host="127.0.0.1")) for command, own in workers]
    loopback = "::1" if ":" in settings.host else "127.0.0.1"
    host = loopback if is_wildcard(settings.host) else settings.host
    url = f"{scheme}://{join_address(host, port)}"
    name = (settings.served_model_name or default_names(settings.model or ""))[0]
    return ClusterPlan(
        FrontendSettings.take_from(shared), workers, settings.rank_timeout, url, name, route
    )


def embedding_settings(settings: ServeSettings, model: str) -> ServeSettings:
    """For an `--embedding-model`, without what is meant for the main model."""
    unset = dict.fromkeys(("revision", "tokenizer", "chat_template", "max_model_len"))
    return settings.replace(model=model, served_model_name=(), **unset)


def _examine(settings: ServeSettings) -> ExampleRoute:
    """Raises if the model is not supported."""
    assert settings.model
    if settings.uses_external_engine:
        from baton.worker.adapters.connect import load_expected_model  # With aiohttp and ZeroMQ.

        text_files = load_expected_model(KvWorkerSettings.take_from(settings), "decode").text_files
    else:
        files = find_model(settings.model, settings.revision, weights=False)
        if is_encoder(files):
            require_stated_task(files)
            return "rerank" if examine_encoder(settings)[0].card.task == "rerank" else "embeddings"
        find_decoder(KvWorkerSettings.take_from(settings))
        text_files = load_text_files(files, settings.chat_template, settings.tokenizer)
    if settings.chat_template:
        ModelTokenizer(text_files)  # It raises if the template is wrong.
    return "chat/completions" if text_files.chat_template else "completions"


def _fetched(settings: ServeSettings, weights: bool) -> ServeSettings:
    """With the model on disk, under the names that it was given by."""
    assert settings.model
    files = find_model(settings.model, settings.revision, weights=weights)
    names = settings.served_model_name or default_names(settings.model)
    return settings.replace(model=str(files.path), served_model_name=names)


@asynccontextmanager
async def open_cluster(plan: ClusterPlan, drain: Drain) -> AsyncIterator[None]:
    settings = plan.frontend
    # Services that are started by hand know only the user's own secret.
    is_shared = settings.discovery_dir or settings.uses_etcd or settings.router_endpoint
    variables = {} if is_shared else {RUN_VARIABLE: new_secret()}
    # A folder of its own, so that two clusters on one machine do not take each other's workers.
    with (
        tempfile.TemporaryDirectory(prefix="baton-") as private,
        listen(settings.host, settings.http_port, "--http-port") as listener,
    ):
        frontend, *workers = (
            Child(
                command,
                own.replace(discovery_dir=own.discovery_dir or Path(private)),
                plan.rank_timeout,
                listener if command == "frontend" else None,
                variables,
            )
            for command, own in (("frontend", settings), *plan.workers)
        )
        async with (
            in_background(*(worker.supervise() for worker in workers)),
            in_background(frontend.supervise()),  # It stops first, and so sees no worker vanish.
        ):
            await _show_loading(plan.model_name, workers)
            await frontend.ready.wait()
            for child in *workers, frontend:
                child.release_output()
            await _await_workers(plan.url, count=len(workers))
            curl = curl_line(plan.url, plan.model_name, plan.example_route, settings, Path(private))
            print(f"\nBaton is serving {plan.model_name} at {plan.url}. Try:\n")
            print(f"  {curl}\n")
            print(f"The console is at {plan.url}/\n", flush=True)
            async with in_background(drain.carry_out(frontend.retire, settings.drain_timeout)):
                yield


async def _show_loading(model_name: str, workers: list[Child]) -> None:
    console, title = Console(stderr=True), f"Loading {model_name}"
    if not console.is_terminal:
        print(title, flush=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(title), total=len(workers))
        while not all(worker.ready.is_set() for worker in workers):
            bar.update(task, completed=sum(worker.progress for worker in workers))
            await asyncio.sleep(0.05)


async def _await_workers(url: str, count: int) -> None:
    """Until the frontend has them all, the first request would not be disaggregated."""
    # The certificate need not name this address. Nothing secret is sent, and it is our own child.
    client = HttpClient(URL(url), use_proxy=False, ssl=False, timeout=aiohttp.ClientTimeout(5))
    try:
        async with client as http, asyncio.timeout(_JOIN_TIMEOUT_S):
            while await _count_ready(http) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise SetupError("the frontend does not see every worker; its log says why") from None


async def _count_ready(http: HttpClient) -> int:
    try:
        instances = (await http.fetch("GET", "/health")).json["instances"]
    except (aiohttp.ClientError, TimeoutError):
        return 0
    if any(instance["state"] == "incompatible" for instance in instances):
        raise SetupError("the frontend refuses one of the workers; its warning above says why")
    return sum(instance["state"] == "ready" for instance in instances)
