"""A service as a process: its event loop, its signals, and how it starts up."""

import argparse
import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from contextlib import AbstractAsyncContextManager, suppress

import uvloop

from baton.cli.flags import command_of, parse_settings
from baton.runtime.cards import Role
from baton.runtime.drain import Drain
from baton.runtime.errors import BatonError
from baton.runtime.settings.commands import (
    FrontendSettings,
    KvWorkerSettings,
    RouterServiceSettings,
    ServeSettings,
    ServiceSettings,
    WorkerSettings,
)
from baton.runtime.settings.sources import misspelt_variables
from baton.runtime.tasks import in_background
from baton.runtime.telemetry.logs import configure_logging
from baton.supervisor.channel import GRACE_S, STOP_SIGNAL, SupervisorChannel, inherit_listener

log = logging.getLogger(__name__)


def run_service(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    command, settings = command_of(parser), parse_settings(parser, arguments)
    configure_logging(command, settings.log_level, settings.log_format)
    for name, meant in misspelt_variables(os.environ):
        log.warning("%s is not a setting, and is ignored; did you mean %s?", name, meant)
    lifeline, drain = SupervisorChannel.inherit(), Drain()
    _allow_many_connections()
    try:
        uvloop.run(_until_signalled(_prepare(command, settings, drain, lifeline), drain, lifeline))
    except BatonError as error:
        if not lifeline.report_failure(str(error)):
            raise
        sys.exit(1)
    finally:
        # Python waits for its threads as it exits, and the engine's may be stuck.
        threading.Thread(target=_leave_anyway, daemon=True).start()


def _leave_anyway() -> None:
    time.sleep(GRACE_S)
    os._exit(1)


def _allow_many_connections() -> None:
    """Each stream takes a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _prepare(
    command: str, settings: ServiceSettings, drain: Drain, lifeline: SupervisorChannel
) -> AbstractAsyncContextManager[object]:
    """The slow, blocking part of starting: before the loop, while any signal still ends it."""
    # Each command imports its own code only, since each import costs every such process memory.
    if isinstance(settings, ServeSettings):
        from baton.supervisor.cluster import open_cluster, plan_cluster

        return open_cluster(plan_cluster(settings), drain)
    if isinstance(settings, FrontendSettings):
        from baton.wiring.frontend import prepare_frontend

        return prepare_frontend(settings, drain, inherit_listener())
    if isinstance(settings, RouterServiceSettings):
        from baton.wiring.router import serve_router

        drain.ended = drain.begun  # It has nothing to finish: frontends plan in its place.
        return serve_router(settings)
    assert isinstance(settings, WorkerSettings)
    if not isinstance(settings, KvWorkerSettings):
        from baton.wiring.embed import prepare_embed_worker

        return prepare_embed_worker(settings, drain, lifeline)
    role: Role = "prefill" if command == "prefill-worker" else "decode"
    if settings.uses_external_engine:
        from baton.wiring.adapter import prepare_adapter

        return prepare_adapter(settings, role, drain, lifeline)
    if settings.node_rank > 0:
        from baton.wiring.node import prepare_node

        return prepare_node(settings, drain)
    from baton.wiring.worker import prepare_worker

    return prepare_worker(settings, role, drain, lifeline)


async def _until_signalled(
    service: AbstractAsyncContextManager[object], drain: Drain, lifeline: SupervisorChannel
) -> None:
    """SIGTERM drains a service that is up. Any other signal, or a second one, stops it at once."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    phase = "starting"

    def on_signal(number: int) -> None:
        nonlocal phase
        if number == signal.SIGTERM and phase == "serving":
            phase = "draining"
            drain.begun.set()
        elif phase != "stopping":  # Nothing must cut the clean-up short.
            phase = "stopping"
            task.cancel()

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, STOP_SIGNAL:
        is_ignored = signal.getsignal(number) == signal.SIG_IGN  # As under nohup.
        if number in (signal.SIGTERM, STOP_SIGNAL) or not is_ignored:
            loop.add_signal_handler(number, on_signal, number)

    async def report_drain() -> None:
        await drain.begun.wait()
        lifeline.report_draining()

    with suppress(asyncio.CancelledError):
        async with in_background(lifeline.send_heartbeats(), report_drain()), service:
            gc.freeze()  # What start-up made lives for ever.
            lifeline.report_ready()
            phase = "serving"
            await drain.ended.wait()
            phase = "stopping"
