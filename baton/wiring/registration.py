"""The last steps of every worker's start."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from baton.runtime.cards import WorkerCard
from baton.runtime.discovery.protocol import Discovery
from baton.runtime.rpc.server import run_server
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.cluster import DiscoverySection
from baton.wiring.connections import publishing
from baton.worker.reachability import require_reachable
from baton.worker.reporting import Reporter


@asynccontextmanager
async def registered(
    settings: DiscoverySection,
    trust: Trust,
    discovery: Discovery,
    card: WorkerCard,
    server: grpc.aio.Server,
    reporter: Reporter,
) -> AsyncIterator[None]:
    """It answers and reports before anyone is told to call it."""
    async with run_server(server, card.id):
        await require_reachable(card.peer, trust)
        async with publishing(settings, card.id, reporter), discovery.register(card):
            yield
