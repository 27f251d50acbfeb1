"""The parts of a worker whose engine is another project's server, put together.

The worker is in the cluster only while the server is healthy, and under a new id each time:
a server that comes back has an empty cache, and may have other limits or another model.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from baton.decode_worker.service import DecoderService
from baton.protos import worker_pb2_grpc as stubs
from baton.runtime.cards import Role, Status, WorkerCard, new_worker_id
from baton.runtime.drain import Drain
from baton.runtime.errors import BatonError
from baton.runtime.host.network import join_address
from baton.runtime.rpc.client import ChannelPool
from baton.runtime.rpc.server import bind_server
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.commands import KvWorkerSettings
from baton.runtime.tasks import in_background
from baton.runtime.telemetry.tracing import Tracer
from baton.supervisor.channel import SupervisorChannel
from baton.wiring.connections import advertised_host, open_discovery, open_tracer, worker_trust
from baton.wiring.registration import registered
from baton.worker.adapters.connect import PROBE, adopt, expect_model
from baton.worker.adapters.dialect import Expected
from baton.worker.adapters.engine import ExternalEngine
from baton.worker.adapters.engine_supervisor import EngineSupervisor, keeping
from baton.worker.adapters.prefill_client import ExternalGenerator
from baton.worker.adapters.prefill_service import PrefillerService
from baton.worker.adapters.server import Server
from baton.worker.frontend_streams import Sessions
from baton.worker.reporting import Reporter
from baton.worker.service import WorkerService
from baton.worker.status import WorkerStatus

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 10.0


def prepare_adapter(
    settings: KvWorkerSettings,
    role: Role,
    drain: Drain | None = None,
    lifeline: SupervisorChannel | None = None,
) -> AbstractAsyncContextManager["Adapter"]:
    """Blocks while it fetches the tokenizer. The result serves."""
    trust, expected = worker_trust(settings), expect_model(settings, role)
    return _serve(
        settings, role, trust, expected, drain or Drain(), lifeline or SupervisorChannel(None)
    )


@asynccontextmanager
async def _serve(
    settings: KvWorkerSettings,
    role: Role,
    trust: Trust,
    expected: Expected,
    drain: Drain,
    line: SupervisorChannel,
) -> AsyncIterator["Adapter"]:
    with keeping(settings, expected) as (keeper, settings), open_tracer(f"{role}-worker") as tracer:
        async with Server(settings.engine_url or "", settings.engine_api_key) as server:
            adapter = Adapter(settings, role, trust, expected, keeper, server, tracer, line)
            draining = drain.carry_out(adapter.finish, settings.drain_timeout)
            async with in_background(adapter.run(drain), draining):
                await adapter.has_served.wait()
                yield adapter


@dataclass(frozen=True, slots=True)
class Life:
    card: WorkerCard
    engine: ExternalEngine
    standing: WorkerStatus
    sessions: Sessions


@dataclass(slots=True)
class Adapter:
    settings: KvWorkerSettings
    role: Role
    trust: Trust
    expected: Expected
    keeper: EngineSupervisor
    server: Server
    tracer: Tracer
    lifeline: SupervisorChannel
    life: Life | None = None
    has_served: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, drain: Drain) -> NoReturn:
        """Raises if the first life cannot begin."""
        pause_s, told = _FIRST_PAUSE_S, None
        while True:
            try:
                async with self._living(drain) as self.life:
                    pause_s, told = _FIRST_PAUSE_S, None
                    self.has_served.set()
                    await asyncio.Future()
            except BatonError as error:
                if not self.has_served.is_set():
                    raise
                if told != (told := str(error)):
                    log.warning("out of the cluster until %s is back: %s", self.server.url, told)
            self.life = None
            if drain.begun.is_set():
                drain.ended.set()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def finish(self) -> None:
        if life := self.life:
            life.standing.begin_draining()
            await life.sessions.dismissed()
            await life.engine.wait_until_idle()

    @asynccontextmanager
    async def _living(self, drain: Drain) -> AsyncIterator[Life]:
        settings, trust, text_files = self.settings, self.trust, self.expected.text_files
        await self.keeper.await_health(self.server)
        engine = await adopt(self.server, self.expected, settings, self.role)
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            await enter(in_background(engine.run()))
            await engine.calibrate(text_files.tokenizer.encode(PROBE, add_special_tokens=False).ids)
            server, port = bind_server(settings.host, settings.rpc_port, trust)
            card = self._card(engine, port)
            standing, reporter = (
                WorkerStatus(card.id, self.role),
                Reporter(engine, (), card.sends_kv_events),
            )
            sessions, channels = Sessions(card.id, standing, self.tracer), ChannelPool(trust)
            generator = ExternalGenerator(engine, channels, settings.prefill_queue_timeout)
            is_fixed = card.handoff == "none"
            common = WorkerService(card.id, text_files, reporter, standing, drain, is_fixed)
            decoder, prefiller = (
                DecoderService(generator, sessions),
                PrefillerService(card.id, engine, self.tracer),
            )
            # The stubs' types do not know of methods that stream through their context.
            stubs.add_WorkerServicer_to_server(common, server)  # type: ignore[arg-type]
            stubs.add_DecoderServicer_to_server(decoder, server)  # type: ignore[arg-type]
            stubs.add_PrefillerServicer_to_server(prefiller, server)  # type: ignore[arg-type]

            def note_role(status: Status) -> None:
                self.role = status.role
                self.lifeline.report_status(card.id, status)

            stack.enter_context(standing.heard_by(note_role))
            await enter(aclosing(channels))
            await enter(in_background(reporter.run()))
            discovery = await enter(open_discovery(settings))
            await enter(registered(settings, trust, discovery, card, server, reporter))
            log.info(
                "%s serves %s at %s, from %s at %s, for sequences of up to %d tokens",
                *(card.id, card.model.names[0], card.address, card.engine, self.server.url),
                card.model.max_model_len,
            )
            yield Life(card, engine, standing, sessions)

    def _card(self, engine: ExternalEngine, port: int) -> WorkerCard:
        facts, host = engine.facts, advertised_host(self.settings)
        return WorkerCard(
            id=new_worker_id(),
            role=self.role,
            address=join_address(host, port),
            host=host,
            pid=os.getpid(),
            model=engine.card,
            engine=self.settings.engine,
            kernels=self.settings.engine,
            instruction_set=None,
            transports=() if facts.handoff == "none" else ("nixl",),
            num_blocks=facts.num_blocks,
            sends_kv_events=facts.kv_events is not None,
            max_num_seqs=facts.max_num_seqs,
            handoff=facts.handoff,
            capabilities=facts.capabilities,
        )
