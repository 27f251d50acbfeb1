"""The parts of an embed worker's process, put together."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial

from baton.protos import worker_pb2_grpc as stubs
from baton.runtime.cards import WorkerCard, new_worker_id
from baton.runtime.drain import Drain
from baton.runtime.host.network import join_address
from baton.runtime.rpc.server import bind_server
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.commands import WorkerSettings
from baton.runtime.tasks import in_background
from baton.supervisor.channel import SupervisorChannel
from baton.task_worker.encoders.loading import LoadedEncoder, load_encoder
from baton.task_worker.service import EncoderService
from baton.wiring.connections import advertised_host, open_discovery, open_tracer, worker_trust
from baton.wiring.registration import registered
from baton.worker.frontend_streams import Sessions
from baton.worker.reporting import Reporter
from baton.worker.service import WorkerService
from baton.worker.status import WorkerStatus

log = logging.getLogger(__name__)


def prepare_embed_worker(
    settings: WorkerSettings, drain: Drain | None = None, lifeline: SupervisorChannel | None = None
) -> AbstractAsyncContextManager[WorkerCard]:
    """Blocks while it loads the model. The result serves."""
    trust, loaded = worker_trust(settings), load_encoder(settings)
    return _serve(settings, trust, loaded, drain or Drain(), lifeline or SupervisorChannel(None))


@asynccontextmanager
async def _serve(
    settings: WorkerSettings,
    trust: Trust,
    loaded: LoadedEncoder,
    drain: Drain,
    lifeline: SupervisorChannel,
) -> AsyncIterator[WorkerCard]:
    engine, host, id_ = loaded.engine, advertised_host(settings), new_worker_id()
    standing, reporter = WorkerStatus(id_, "embed"), Reporter(engine, (), sends_kv_events=False)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        sessions = Sessions(id_, standing, stack.enter_context(open_tracer("embed-worker")))
        discovery = await enter(open_discovery(settings))
        server, port = bind_server(settings.host, settings.rpc_port, trust)
        card = WorkerCard(
            id=id_,
            role="embed",
            address=join_address(host, port),
            host=host,
            pid=os.getpid(),
            model=loaded.card,
            engine="builtin",
            kernels=loaded.kernels,
            instruction_set=None,
            transports=(),
            num_blocks=0,
            sends_kv_events=False,
            handoff="none",
            capabilities=(),
        )
        common = WorkerService(
            id_, loaded.text_files, reporter, standing, drain, has_fixed_role=True
        )
        encoder = EncoderService(engine, sessions)
        # The stubs' types do not know of methods that stream through their context.
        stubs.add_WorkerServicer_to_server(common, server)  # type: ignore[arg-type]
        stubs.add_EncoderServicer_to_server(encoder, server)  # type: ignore[arg-type]

        async def finish() -> None:
            standing.begin_draining()
            await sessions.dismissed()

        watchers = engine.step_thread.watch(standing.note_stuck), standing.require_recovery()
        draining = drain.carry_out(finish, settings.drain_timeout)
        await enter(in_background(engine.run(), reporter.run(), *watchers, draining))
        await enter(registered(settings, trust, discovery, card, server, reporter))
        stack.enter_context(standing.heard_by(partial(lifeline.report_status, id_)))
        log.info(
            "%s serves %s at %s, for inputs of up to %d tokens",
            *(id_, card.model.names[0], card.address, card.model.max_model_len),
        )
        yield card
