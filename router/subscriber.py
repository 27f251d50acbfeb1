"""Keeping a standalone router told of every worker's reports."""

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
    roster = WorkerTasks(discovery)

    async def follow(card: WorkerCard) -> None:
        told = None
        while roster.is_registered(card.id):
            if card.role == "embed":  # Frontends choose among those themselves.
                await asyncio.sleep(RETRY_S)
                continue
            try:
                await _relay(router, card, bus)
            except Unavailable as error:
                await asyncio.sleep(RETRY_S)
                if str(error) != told and roster.is_registered(
                    card.id
                ):  # Or it left in good order.
                    told = str(error)
                    log.warning("worker %s at %s is unreachable: %s", card.id, card.address, told)

    await roster.run(follow)


async def _relay(router: Router, card: WorkerCard, bus: EventBus) -> None:
    async with aclosing(bus.reports(card.peer)) as reports:
        async with silence_timeout(Unavailable):
            snapshot = await anext(reports)
        router.add(card, snapshot, now_ms())
        log.info("%s worker %s has joined", card.role, card.id)
        try:
            async with silence_timeout(Unavailable) as heard:
                async for report in reports:
                    heard()
                    router.apply(card.id, report, now_ms())
        finally:
            router.remove(card.id)
