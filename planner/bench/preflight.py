"""Checks before a run: which model the server has, and whether it answers a request at all."""

import asyncio
from dataclasses import replace

import aiohttp

from baton.planner.bench.client import BenchServer, connection_error
from baton.planner.bench.datasets import PromptGenerator
from baton.planner.bench.load import closed_loop, measure
from baton.runtime.errors import SettingsError, Unavailable

_LISTING_TIMEOUT_S = 10
_MAX_NAMES_SHOWN = 8
_NUM_ATTEMPTS = 4


async def list_models(server: BenchServer) -> list[str]:
    """The server's generative models, or an empty list if it does not list any."""
    timeout_s = min(server.timeout_s, _LISTING_TIMEOUT_S)
    try:
        async with server.client() as http, asyncio.timeout(timeout_s):
            listing = (await http.fetch("GET", "/v1/models")).json
    except (aiohttp.ClientError, TimeoutError) as error:
        timed_out = f"no reply in {timeout_s:g} s"
        problem = timed_out if isinstance(error, TimeoutError) else connection_error(error)
        raise Unavailable(
            f"no server answers at {server.public_url} ({problem}); start one, or give --url"
        ) from error
    try:
        return [m["id"] for m in listing["data"] if m.get("task") not in ("embed", "rerank")]
    except (LookupError, TypeError, AttributeError):
        return []


def choose_model(server: BenchServer, models: list[str]) -> BenchServer:
    """A `--model` that is not listed may be an alias, so it is left for `warm_up` to check."""
    if server.model is not None or not models:
        return server
    if len(models) > 1:
        listed = format_models(models)
        raise SettingsError(f"{server.public_url} serves {listed}; choose with --model")
    return replace(server, model=models[0])


async def warm_up(server: BenchServer, prompts: PromptGenerator, models: list[str]) -> None:
    """Require one success, so that a wrong flag gives one clear error and not a failed run."""
    for attempt in range(_NUM_ATTEMPTS):  # llama-server fails a reply that is not valid UTF-8.
        request = prompts.request(("warm-up", attempt), input_length=4, output_length=2)
        (reply,) = (await measure(server, closed_loop([request], 1))).replies
        if not (error := reply.error or ""):
            return
        if not error.startswith(("HTTP 5", "error event")):
            break
    url, status = server.public_url, error.partition(":")[0]
    if status in ("HTTP 401", "HTTP 403"):
        hint = "give its key as --api-key, or in BATON_API_KEY or OPENAI_API_KEY"
    elif models and server.model not in models and status in ("HTTP 400", "HTTP 404"):
        raise SettingsError(f"{url} has no model {server.model}; it serves {format_models(models)}")
    elif status in ("HTTP 404", "HTTP 405"):
        hint = "check --url, --model and --chat"
    elif status in ("HTTP 400", "HTTP 422"):
        hint = "see --chat, --text and --extra-body"
    else:
        raise Unavailable(f"{url} failed a first request ({error})")
    raise SettingsError(f"{url} refused a first request ({error}); {hint}")


def format_models(models: list[str]) -> str:
    more = len(models) - _MAX_NAMES_SHOWN
    return ", ".join(models[:_MAX_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
