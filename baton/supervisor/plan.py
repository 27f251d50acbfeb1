"""Decides which services `baton serve` starts, and with which settings."""

from dataclasses import dataclass
from typing import Literal

from baton.engine.loading.backends import find_decoder
from baton.engine.loading.speculation import DraftModel
from baton.engine.models.encoder import is_encoder, require_stated_task
from baton.frontend.http.tls import load_tls
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.runtime.errors import SettingsError
from baton.runtime.host.network import is_wildcard, join_address, listen
from baton.runtime.model_files.locate import default_names, find_model, find_tokenizer
from baton.runtime.model_files.overrides import load_served_text
from baton.runtime.settings.commands import (
    FrontendSettings,
    KvWorkerSettings,
    ServeSettings,
    WorkerSettings,
)
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.supervisor.placement import place_adapters, place_workers
from baton.task_worker.encoders.loading import examine_encoder

ExampleRoute = Literal["chat/completions", "completions", "embeddings", "rerank"]


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    frontend: FrontendSettings
    workers: list[tuple[str, WorkerSettings]]  # Such as ("decode-worker", settings).
    rank_timeout: float
    url: str
    model_name: str
    example_route: ExampleRoute


def plan_cluster(settings: ServeSettings) -> ClusterPlan:
    """Checks the settings, and then downloads the models once for all workers."""
    with listen(settings.host, settings.http_port, "--http-port") as listener:
        port = listener.getsockname()[1]
    scheme = "https" if load_tls(settings) else "http"
    model = settings.model or DEFAULT_MODEL
    name = (settings.served_model_name or default_names(model))[0]
    settings = settings.replace(model=model, http_port=port)
    encoders = [embedding_settings(settings, each) for each in settings.embedding_model]
    for encoder in encoders:
        examine_encoder(encoder)
    if settings.tokenizer:
        settings = settings.replace(tokenizer=str(find_tokenizer(settings.tokenizer).path))
    route = _check_model(settings)

    workers: list[tuple[str, WorkerSettings]] = []
    if settings.uses_external_engine:
        workers += place_adapters(settings)
    elif route in ("embeddings", "rerank"):
        settings = _download(settings, weights=True)
        workers.append(("embed-worker", WorkerSettings.take_from(settings)))
    else:
        settings = _download(settings, weights=settings.reads_weights)
        settings = _download_draft(settings)
        placement = place_workers(settings)
        workers += placement.workers
        if placement.note:
            print(placement.note, flush=True)
    for encoder in encoders:
        workers.append(("embed-worker", WorkerSettings.take_from(_download(encoder, weights=True))))
    # Workers need no config file: it has been read, and only the routing policy can be reloaded.
    # They stay on loopback, because --host applies to the API only.
    workers = [(command, own.replace(config=None, host="127.0.0.1")) for command, own in workers]

    frontend = FrontendSettings.take_from(settings)
    if settings.uses_external_engine or settings.chat_template:
        # The frontend gets the model from its workers. They can read more kinds of files, and each
        # reads the template as it starts, so restarting a worker picks up an edited template.
        unset = dict.fromkeys(("model", "tokenizer", "revision", "chat_template"))
        frontend = frontend.replace(served_model_name=(), **unset)
    loopback = "::1" if ":" in settings.host else "127.0.0.1"
    host = loopback if is_wildcard(settings.host) else settings.host
    url = f"{scheme}://{join_address(host, port)}"
    return ClusterPlan(frontend, workers, settings.rank_timeout, url, name, route)


def embedding_settings(settings: ServeSettings, model: str) -> ServeSettings:
    """The settings for an --embedding-model, without those that apply to the main model only."""
    unset = dict.fromkeys(("revision", "tokenizer", "chat_template", "max_model_len"))
    automatic = dict.fromkeys(("runner", "load_format"), "auto")
    return settings.replace(model=model, served_model_name=(), **automatic, **unset)


def _check_model(settings: ServeSettings) -> ExampleRoute:
    """Raises if the model is not supported. Returns the API route that suits it."""
    assert settings.model
    if settings.uses_external_engine:
        from baton.worker.adapters.connect import load_expected_model  # This imports ZeroMQ.

        text_files = load_expected_model(KvWorkerSettings.take_from(settings), "decode").text_files
    else:
        files = find_model(settings.model, settings.revision, weights=False)
        if is_encoder(files) or settings.runner == "pooling":
            if settings.runner != "pooling":
                require_stated_task(files)
            if settings.hf_overrides:
                raise SettingsError("--hf-overrides is for models that generate; edit config.json")
            task = examine_encoder(settings).spec.card.task
            return "rerank" if task == "rerank" else "embeddings"
        find_decoder(KvWorkerSettings.take_from(settings))
        text_files = load_served_text(files, KvWorkerSettings.take_from(settings))
        if settings.speculative_config.model:
            DraftModel(KvWorkerSettings.take_from(settings), text_files)  # It checks the draft.
    if settings.chat_template:
        ModelTokenizer(text_files)  # This raises if the template is invalid.
    return "chat/completions" if text_files.chat_template else "completions"


def _download(settings: ServeSettings, weights: bool) -> ServeSettings:
    """Returns settings with the model's local path, which still serve it under its given name."""
    assert settings.model
    files = find_model(settings.model, settings.revision, weights=weights)
    names = settings.served_model_name or default_names(settings.model)
    return settings.replace(model=str(files.path), served_model_name=names)


def _download_draft(settings: ServeSettings) -> ServeSettings:
    config = settings.speculative_config
    if not config.model:
        return settings
    files = find_model(config.model, config.revision, weights=settings.reads_weights)
    return settings.replace(speculative_config=config.replace(model=str(files.path)))
