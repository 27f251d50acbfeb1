"""Subscribes a standalone router to the KV events and load reports of every worker."""

import asyncio
import logging
from contextlib import aclosing

from baton.router.router import Router
from baton.runtime.cards import WorkerCard
from baton.runtime.discovery.protocol import Discovery
from baton.runtime.discovery.worker_tasks import RETRY_S, WorkerTasks
from baton.runtime.errors import Unavailable
from baton.runtime.events.reports import EventBus
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.timing import now_ms

log = logging.getLogger(__name__)


async def subscribe_to_workers(router: Router, discovery: Discovery, bus: EventBus) -> None:
    workers = WorkerTasks(discovery)

    async def subscribe(card: WorkerCard) -> None:
        last_logged = None
        while workers.is_registered(card.id):
            if card.role == "embed":  # Frontends route to embed workers themselves.
                await asyncio.sleep(RETRY_S)
                continue
            try:
                await _apply_reports(router, card, bus)
            except Unavailable as error:
                await asyncio.sleep(RETRY_S)
                # A worker that has deregistered meanwhile shut down cleanly.
                if str(error) != last_logged and workers.is_registered(card.id):
                    last_logged = str(error)
                    log.warning(
                        "worker %s at %s is unreachable: %s", card.id, card.address, last_logged
                    )

    await workers.run(subscribe)


async def _apply_reports(router: Router, card: WorkerCard, bus: EventBus) -> None:
    async with aclosing(bus.reports(card.peer)) as reports:
        async with silence_timeout(Unavailable):
            snapshot = await anext(reports)
        router.add(card, snapshot, now_ms())
        log.info("%s worker %s has joined", card.role, card.id)
        try:
            async with silence_timeout(Unavailable) as reset_timeout:
                async for report in reports:
                    reset_timeout()
                    router.apply(card.id, report, now_ms())
        finally:
            router.remove(card.id)
