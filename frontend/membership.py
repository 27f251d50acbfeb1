"""Keeping a connection to each worker.

Discovery says whom to call. After that the connection itself says whether a worker is alive,
which is both quicker and independent of discovery's own health.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from typing import Literal

import grpc

from baton.frontend.catalog import Catalog, ServedModel
from baton.frontend.link import WorkerLink
from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import WorkerStub
from baton.router.router import Router
from baton.runtime import rpc, wire
from baton.runtime.cards import PROTOCOL_VERSION, WorkerCard, WorkerId
from baton.runtime.discovery import Discovery
from baton.runtime.errors import BatonError, ModelError, Unavailable
from baton.runtime.events import EventBus, Load, Report
from baton.runtime.roster import RETRY_S, Roster
from baton.runtime.tasks import race
from baton.runtime.timing import Timing, now_ms

log = logging.getLogger(__name__)

_DESCRIBE_TIMEOUT_S = 30.0

State = Literal["connecting", "ready", "unreachable", "incompatible"]


@dataclass(slots=True)
class Member:
    card: WorkerCard
    state: State = "connecting"
    problem: str | None = None
    load: Load = field(default_factory=Load)
    timing: Timing | None = None


class Membership:
    def __init__(
        self, catalog: Catalog, router: Router, discovery: Discovery, bus: EventBus
    ) -> None:
        self.members: dict[WorkerId, Member] = {}
        self._catalog, self._router, self._bus = catalog, router, bus
        self._roster = Roster(discovery)

    async def run(self) -> None:
        await self._roster.run(self._follow)

    async def _follow(self, card: WorkerCard) -> None:
        member = self.members[card.id] = Member(card)
        while self._roster.lists(card.id):
            try:
                await self._connect(member)
            except BatonError as error:
                before, member.problem = member.state, str(error)
                member.state = "unreachable" if isinstance(error, Unavailable) else "incompatible"
                await asyncio.sleep(RETRY_S)
                if member.state != before and self._roster.lists(
                    card.id
                ):  # Or it left in good order.
                    _log_problem(member, was_reached=before != "connecting")
        del self.members[card.id]

    async def _connect(self, member: Member) -> None:
        card = member.card
        if card.model.protocol != PROTOCOL_VERSION:
            raise ModelError(f"protocol differs ({PROTOCOL_VERSION} and {card.model.protocol})")
        async with (
            rpc.open_channel(card.address) as channel,
            aclosing(self._bus.reports(card.peer)) as reports,
        ):
            with closing(WorkerLink(channel, card.peer)) as link:
                await link.greet()  # Reports that come over NATS do not show that we can reach it.
                async with rpc.answered_in_time(Unavailable):
                    snapshot = await anext(reports)
                with (await self._model_of(card, channel)).joined_by(card, link):
                    await race(link.run(), self._relay(member, snapshot, reports))

    async def _relay(
        self, member: Member, snapshot: Report, reports: AsyncIterator[Report]
    ) -> None:
        card, report = member.card, snapshot
        self._router.add(card, snapshot, now_ms())
        member.state, member.problem = "ready", None
        log.info("%s worker %s is ready at %s", card.role, card.id, card.address)
        try:
            while True:
                member.load, member.timing = report.load, report.timing
                report = await anext(reports)
                self._router.apply(card.id, report, now_ms())
        finally:
            self._router.remove(card.id)

    async def _model_of(self, card: WorkerCard, channel: grpc.aio.Channel) -> ServedModel:
        if model := self._catalog.match(card.model):
            return model
        with rpc.failing_as(Unavailable):
            files = await WorkerStub(channel).Describe(
                pb.DescribeRequest(), metadata=rpc.to(card.peer), timeout=_DESCRIBE_TIMEOUT_S
            )
        codec = await asyncio.to_thread(self._catalog.make_codec, wire.text_files_from_wire(files))
        return self._catalog.add(card.model, codec)


def _log_problem(member: Member, was_reached: bool) -> None:
    card, problem = member.card, member.problem
    if member.state == "unreachable" and not was_reached:
        problem = f"{problem}; if it is running, check its --host and --advertise-host"
    log.warning(
        "%s worker %s at %s is %s: %s", card.role, card.id, card.address, member.state, problem
    )
