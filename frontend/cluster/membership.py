"""Keeping a connection to each worker.

Discovery says whom to call. After that the connection itself says whether a worker is alive,
which is both quicker and independent of discovery's own health.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import grpc

from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.link import WorkerLink
from baton.frontend.cluster.versions import TextLayer, Version
from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import WorkerStub
from baton.router.router import Router
from baton.runtime.cards import PROTOCOL_VERSION, WorkerCard, WorkerId, WorkerState
from baton.runtime.discovery.protocol import Discovery
from baton.runtime.discovery.worker_tasks import RETRY_S, WorkerTasks
from baton.runtime.errors import BatonError, ModelError, Unavailable
from baton.runtime.events.reports import EventBus, Report, WorkerLoad
from baton.runtime.rpc import wire
from baton.runtime.rpc.client import addressed_to, open_channel, rpc_errors_as
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.rpc.trust import Trust
from baton.runtime.tasks import in_background, race
from baton.runtime.timing import Timing, now_ms

log = logging.getLogger(__name__)

_DESCRIBE_TIMEOUT_S = 30.0
_DEPARTURE_POLL_S = 0.1

State = WorkerState | Literal["connecting", "drained", "unreachable", "incompatible"]


@dataclass(slots=True)
class Member:
    card: WorkerCard  # With the role that it has now.
    state: State = "connecting"
    problem: str | None = None
    load: WorkerLoad = field(default_factory=WorkerLoad)
    timing: Timing | None = None
    reported_ms: float | None = None
    link: WorkerLink | None = None
    version: str | None = None  # Known once it has been reached.


class Membership:
    def __init__(
        self, catalog: Catalog, router: Router, discovery: Discovery, bus: EventBus, trust: Trust
    ) -> None:
        self.members: dict[WorkerId, Member] = {}
        self._catalog, self._router, self._bus = catalog, router, bus
        self._roster, self._trust = WorkerTasks(discovery), trust
        # The models that had a prefill worker taken from them against the operator's will.
        self._bereft: set[str] = set()
        self._making_codec = asyncio.Lock()

    async def run(self) -> None:
        def note_listing() -> None:
            self._catalog.awaits_discovery = False

        self._catalog.awaits_discovery = True
        async with in_background(self._roster.run(self._follow, note_listing)):
            try:
                await asyncio.Future()
            finally:
                self._catalog.is_closed = True  # First, so that no stream takes it for a loss.

    def has_lost_prefill(self) -> bool:
        """Whether some model's prefill pool has failed as a whole, or has only other versions."""
        for model in filter(lambda model: model.is_ready, self._catalog.models):
            prefilling = [each for each in model.versions if "prefill" in each.roles().values()]
            should_have = prefilling or self._bereft.intersection(model.names)
            if should_have and not any(version.is_ready for version in prefilling):
                return True
        return False

    async def _follow(self, card: WorkerCard) -> None:
        member = self.members[card.id] = Member(card)
        self._catalog.connecting[card.id] = card
        while self._roster.is_registered(card.id):
            try:
                await self._connect(member)
            except BatonError as error:
                self._catalog.connecting.pop(card.id, None)
                if member.state != "drained":
                    await self._note_failure(member, error)
                while member.state == "drained" and self._roster.is_registered(card.id):  # noqa: ASYNC110
                    await asyncio.sleep(_DEPARTURE_POLL_S)
        self._catalog.connecting.pop(card.id, None)
        del self.members[card.id]

    async def _note_failure(self, member: Member, error: BatonError) -> None:
        before, member.problem = member.state, str(error)
        member.state = "unreachable" if isinstance(error, Unavailable) else "incompatible"
        if before == "ready":
            self._note_loss(member.card)
        await asyncio.sleep(RETRY_S)
        if member.state != before and self._roster.is_registered(member.card.id):  # Or it has left.
            _log_problem(member, was_reached=before != "connecting")

    async def _connect(self, member: Member) -> None:
        card = member.card
        if card.model.protocol != PROTOCOL_VERSION:
            raise ModelError(f"protocol differs ({PROTOCOL_VERSION} and {card.model.protocol})")
        async with (
            open_channel(card.address, self._trust) as channel,
            aclosing(self._bus.reports(card.peer)) as reports,
        ):
            with closing(WorkerLink(channel, card)) as link:
                await link.greet()  # Reports that come over NATS do not show that we can reach it.
                async with silence_timeout(Unavailable):
                    snapshot = await anext(reports)
                text = await self._text_layer(card, channel)
                with self._joined(member, text, link, snapshot):
                    await race(link.run(), self._relay(member, snapshot, reports))

    @contextmanager
    def _joined(
        self, member: Member, text: TextLayer, link: WorkerLink, snapshot: Report
    ) -> Iterator[None]:
        card = member.card
        member.version = card.model.version(text.digest)
        with self._catalog.model_for(card.model).joined_by(card, link, text) as version:
            self._catalog.connecting.pop(card.id, None)
            if is_routed := card.role != "embed":
                self._router.add(card, snapshot, now_ms())
            member.link, member.problem = link, None
            link.on_status = partial(self._note_status, member, version, link)
            try:
                link.on_status()
                yield
            finally:
                member.link, link.on_status = None, lambda: None  # A cycle would keep the version.
                if link.has_parted:
                    member.state = "drained"
                if is_routed:
                    self._router.remove(card.id)

    def _note_status(self, member: Member, version: Version, link: WorkerLink) -> None:
        card, status = member.card, link.status
        if "prefill" in (card.role, status.role):
            self._bereft.discard(card.model.names[0])
        member.card, member.state = replace(card, role=status.role), status.state
        if is_stuck := status.state == "stuck":
            self._note_loss(member.card)
        level = logging.WARNING if is_stuck else logging.INFO
        log.log(level, "%s worker %s is %s at %s", status.role, card.id, status.state, card.address)
        version.note_change()
        version.rebalance()

    def _note_loss(self, card: WorkerCard) -> None:
        if card.role == "prefill":
            self._bereft.add(card.model.names[0])

    async def _relay(self, member: Member, report: Report, reports: AsyncIterator[Report]) -> None:
        while True:
            member.load, member.reported_ms = report.load, now_ms()
            member.timing = None if member.card.role == "embed" else report.timing
            report = await anext(reports)
            self._router.apply(member.card.id, report, now_ms())

    async def _text_layer(self, card: WorkerCard, channel: grpc.aio.Channel) -> TextLayer:
        """Made from the worker's own files, unless another worker has brought the same."""
        known = self._catalog.text_layers
        if text := known.get(card.model.text):
            return text
        with rpc_errors_as(Unavailable):
            files = await WorkerStub(channel).Describe(
                pb.DescribeRequest(), metadata=addressed_to(card.peer), timeout=_DESCRIBE_TIMEOUT_S
            )
        # A codec takes a second to make, and a frontend that starts meets all workers at once.
        async with self._making_codec:
            text_files = wire.text_files_from_wire(files)
            digest = card.model.text or await asyncio.to_thread(lambda: text_files.digest)
            if (text := known.get(digest)) is None:
                make, task = self._catalog.make_text_layer, card.model.task
                text = known[digest] = await asyncio.to_thread(make, text_files, task)
            return text


def _log_problem(member: Member, was_reached: bool) -> None:
    card, problem = member.card, member.problem
    if member.state == "unreachable" and not was_reached and "--cluster-" not in str(problem):
        problem = f"{problem}; if it is running, check its --host and --advertise-host"
    log.warning(
        "%s worker %s at %s is %s: %s", card.role, card.id, card.address, member.state, problem
    )
