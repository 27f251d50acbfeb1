"""Before the load: which model the server has, and whether it answers at all."""

import asyncio
from dataclasses import replace

import httpx
import msgspec

from baton.planner.bench.client import BenchServer, Client
from baton.planner.bench.datasets import PromptGenerator
from baton.planner.bench.exchange import Response
from baton.runtime.errors import SettingsError, Unavailable

_LISTING_TIMEOUT_S = 10
_MAX_NAMES_SHOWN = 8
_NUM_ATTEMPTS = 4


class _Model(msgspec.Struct):
    id: str
    task: object = None  # Baton names those that do not generate.


class _Listing(msgspec.Struct):
    data: list[_Model]


def shown_url(target: BenchServer) -> str:
    return str(httpx.URL(target.url).copy_with(userinfo=b""))


async def list_models(target: BenchServer) -> list[str]:
    """Those that generate. Empty if the server keeps no list."""
    response, timeout_s = Response(), min(target.timeout_s, _LISTING_TIMEOUT_S)
    try:
        async with asyncio.timeout(timeout_s):
            await target.endpoint("models").exchange(None, response)
    except (Unavailable, TimeoutError) as error:
        problem = str(error) or f"no reply in {timeout_s:g} s"
        raise Unavailable(
            f"no server answers at {shown_url(target)} ({problem}); start one, or give --url"
        ) from error
    try:
        models = msgspec.json.decode(response.body, type=_Listing).data
    except (ValueError, RecursionError):
        return []
    return [model.id for model in models if model.task not in ("embed", "rerank")]


def choose_model(target: BenchServer, models: list[str]) -> BenchServer:
    """A name that is not listed may still be an alias, so only a request can refuse it."""
    if target.model is not None or not models:
        return target
    if len(models) > 1:
        raise SettingsError(f"{shown_url(target)} serves {listed(models)}; choose with --model")
    return replace(target, model=models[0])


async def warm_up(target: BenchServer, writer: PromptGenerator, models: list[str]) -> None:
    """One request must succeed, so that a mistake is one line and not a run of failures."""
    client, error = Client(target), ""
    for attempt in range(_NUM_ATTEMPTS):  # llama-server fails a reply that is not valid UTF-8.
        call = writer.call(("warm-up", attempt), input_length=4, output_length=2)
        if not (error := (await client.send(call)).error or ""):
            return
        if not error.startswith(("HTTP 5", "error event")):
            break
    url, status = shown_url(target), error.partition(":")[0]
    if status in ("HTTP 401", "HTTP 403"):
        hint = "give its key as --api-key, or in BATON_API_KEY or OPENAI_API_KEY"
    elif models and target.model not in models and status in ("HTTP 400", "HTTP 404"):
        raise SettingsError(f"{url} has no model {target.model}; it serves {listed(models)}")
    elif status in ("HTTP 404", "HTTP 405"):
        hint = "check --url, --model and --chat"
    elif status in ("HTTP 400", "HTTP 422"):
        hint = "see --chat, --text and --extra-body"
    else:
        raise Unavailable(f"{url} failed a first request ({error})")
    raise SettingsError(f"{url} refused a first request ({error}); {hint}")


def listed(models: list[str]) -> str:
    more = len(models) - _MAX_NAMES_SHOWN
    return ", ".join(models[:_MAX_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
