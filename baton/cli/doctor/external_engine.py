"""Checks that a vLLM or llama.cpp server is usable as the engine, without generating anything."""

import asyncio

from baton.cli.doctor.finding import Finding, failure_from_error
from baton.runtime.errors import SettingsError, SetupError, Unavailable
from baton.runtime.settings.commands import KvWorkerSettings
from baton.worker.adapters.connect import connect_engine, load_expected_model
from baton.worker.adapters.engine_supervisor import parse_command
from baton.worker.adapters.server import Server


def examine_external_engine(settings: KvWorkerSettings) -> Finding:
    try:
        return asyncio.run(_examine(settings))
    except SetupError as error:
        return failure_from_error("model", error, default_remedy="check --model and --engine-url")


async def _examine(settings: KvWorkerSettings) -> Finding:
    expected = load_expected_model(settings, "decode")
    if not (url := settings.engine_url):
        parse_command(settings.engine_command or "")
        return Finding("note", "model", f"{expected.source} has a tokenizer; no server was started")
    async with Server(url, settings.engine_api_key) as server:
        try:
            info = (await connect_engine(server, expected, settings, "decode")).info
        except Unavailable as error:
            raise SettingsError(
                f"there is no healthy server at {url} ({error}); start it"
            ) from None
    message = f"{url} serves {expected.source}, for up to {info.max_model_len:,} tokens"
    return Finding("ok", "model", message)
