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
from baton.runtime import rpc, wire
from baton.runtime.cards import PROTOCOL_VERSION, WorkerCard, WorkerId
from baton.runtime.discovery import Discovery, Members
from baton.runtime.errors import BatonError, ModelError, Unavailable
from baton.runtime.events import EventBus, Load, Report
from baton.runtime.tasks import race

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_DESCRIBE_TIMEOUT_S = 30.0

State = Literal["connecting", "ready", "unreachable", "incompatible"]


@dataclass(slots=True)
class Member:
    card: WorkerCard
    state: State = "connecting"
    problem: str | None = None
    load: Load = field(default_factory=Load)


class Membership:
    def __init__(self, catalog: Catalog, discovery: Discovery, bus: EventBus) -> None:
        self.members: dict[WorkerId, Member] = {}
        self._catalog, self._discovery, self._bus = catalog, discovery, bus
        self._listed: Members = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group, aclosing(self._discovery.watch()) as changes:
            async for self._listed in changes:
                for card in self._listed.values():
                    if card.id not in self.members:
                        self.members[card.id] = Member(card)
                        group.create_task(self._follow(self.members[card.id]))

    async def _follow(self, member: Member) -> None:
        card = member.card
        while card.id in self._listed:
            try:
                await self._connect(member)
            except BatonError as error:
                before, member.problem = member.state, str(error)
                member.state = "unreachable" if isinstance(error, Unavailable) else "incompatible"
                await asyncio.sleep(_RETRY_S)
                if member.state != before and card.id in self._listed:  # Or it left in good order.
                    _log_problem(member, was_reached=before != "connecting")
        del self.members[card.id]
        log.info("%s worker %s has left", card.role, card.id)

    async def _connect(self, member: Member) -> None:
        card = member.card
        if card.model.protocol != PROTOCOL_VERSION:
            raise ModelError(f"protocol differs ({PROTOCOL_VERSION} and {card.model.protocol})")
        async with (
            rpc.open_channel(card.address) as channel,
            aclosing(self._bus.reports(card.peer)) as reports,
        ):
            async with rpc.answered_in_time(Unavailable):
                snapshot = await anext(reports)
            model = await self._model_of(card, channel)
            with closing(WorkerLink(channel, card.peer)) as link, model.joined_by(card, link):
                _take_report(member, model, snapshot)
                member.state, member.problem = "ready", None
                log.info("%s worker %s is ready at %s", card.role, card.id, card.address)
                await race(link.run(), _take_reports(member, model, reports))

    async def _model_of(self, card: WorkerCard, channel: grpc.aio.Channel) -> ServedModel:
        if model := self._catalog.match(card.model):
            return model
        with rpc.failing_as(Unavailable):
            files = await WorkerStub(channel).Describe(
                pb.DescribeRequest(), metadata=rpc.to(card.peer), timeout=_DESCRIBE_TIMEOUT_S
            )
        codec = await asyncio.to_thread(self._catalog.make_codec, wire.text_files_from_wire(files))
        return self._catalog.add(card.model, codec)


def _take_report(member: Member, model: ServedModel, report: Report) -> None:
    member.load = report.load
    model.router.apply(member.card.id, report)


async def _take_reports(member: Member, model: ServedModel, reports: AsyncIterator[Report]) -> None:
    async for report in reports:
        _take_report(member, model, report)


def _log_problem(member: Member, was_reached: bool) -> None:
    card, problem = member.card, member.problem
    if member.state == "unreachable" and not was_reached:
        problem = f"{problem}; if it is running, check its --host and --advertise-host"
    log.warning(
        "%s worker %s at %s is %s: %s", card.role, card.id, card.address, member.state, problem
    )
