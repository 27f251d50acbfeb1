"""The parts of a worker process, put together. Both roles are this, under different labels."""

import logging
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    aclosing,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass
from functools import partial

import grpc

from baton.decode_worker.generation import Generator
from baton.decode_worker.kv_connector import Gatherer
from baton.decode_worker.kv_receiver import Borrower
from baton.decode_worker.service import DecoderService
from baton.engine.backend import Backend
from baton.engine.builtin import BuiltinEngine
from baton.engine.loading.loader import LoadedEngine, load_engine
from baton.kvtransfer.choice import open_transports
from baton.kvtransfer.disk_store import open_disk_store
from baton.kvtransfer.store import HostStore
from baton.kvtransfer.transport import Transport
from baton.prefill_worker.kv_sender import LenderService
from baton.prefill_worker.queue import PrefillQueue
from baton.protos import worker_pb2_grpc as stubs
from baton.runtime.cards import Role, WorkerCard, new_worker_id
from baton.runtime.drain import Drain
from baton.runtime.host.network import join_address
from baton.runtime.host.registry import HostSlot
from baton.runtime.model_files.text_files import TextFiles
from baton.runtime.rpc.client import ChannelPool
from baton.runtime.rpc.server import bind_server
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.commands import KvWorkerSettings
from baton.runtime.settings.kv_cache import TierSection
from baton.runtime.tasks import in_background
from baton.runtime.telemetry.tracing import Tracer
from baton.supervisor.channel import SupervisorChannel
from baton.wiring.connections import advertised_host, open_discovery, open_tracer, worker_trust
from baton.wiring.registration import registered
from baton.worker.frontend_streams import Sessions
from baton.worker.reporting import Reporter
from baton.worker.service import WorkerService
from baton.worker.status import WorkerStatus
from baton.worker.tier import Tier

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Worker:
    card: WorkerCard
    engine: BuiltinEngine
    backend: Backend
    transports: Mapping[str, Transport]
    standing: WorkerStatus
    drain: Drain


def prepare_worker(
    settings: KvWorkerSettings,
    role: Role,
    drain: Drain | None = None,
    lifeline: SupervisorChannel | None = None,
) -> AbstractAsyncContextManager[Worker]:
    """Blocks while it loads the model. The result serves."""
    trust, lifeline = worker_trust(settings), lifeline or SupervisorChannel(None)
    loaded = load_engine(settings, lifeline.report_progress)
    loaded.engine.ranks.open_transports()
    return _serve(settings, role, trust, loaded, drain or Drain(), lifeline)


@asynccontextmanager
async def _serve(
    settings: KvWorkerSettings,
    role: Role,
    trust: Trust,
    loaded: LoadedEngine,
    drain: Drain,
    lifeline: SupervisorChannel,
) -> AsyncIterator[Worker]:
    engine, sends_kv_events = loaded.engine, settings.kv_events_config.enable_kv_cache_events
    host = advertised_host(settings)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        stack.callback(engine.ranks.shut_down)
        tracer = stack.enter_context(open_tracer(f"{role}-worker"))
        discovery = await enter(open_discovery(settings))
        opened = stack.enter_context(
            open_transports(settings.kv_transport, engine.memory, settings.host, host, trust)
        )
        transports = {
            name: each for name, each in opened.items() if engine.ranks.supports_transport(name)
        }
        tiers = stack.enter_context(_open_tiers(settings, role, engine))
        reporter = Reporter(engine, tiers, sends_kv_events)
        await enter(in_background(engine.run(), reporter.run(), *(tier.run() for tier in tiers)))
        server, port = bind_server(settings.host, settings.rpc_port, trust)
        card = WorkerCard(
            id=new_worker_id(),
            role=role,
            address=join_address(host, port),
            host=host,
            pid=os.getpid(),
            model=engine.card,
            engine=settings.engine,
            kernels=loaded.kernels.name,
            instruction_set=loaded.kernels.instruction_set,
            transports=tuple(transports),
            num_blocks=loaded.capacity.num_blocks,
            sends_kv_events=sends_kv_events,
            max_num_seqs=settings.max_num_seqs,
        )
        channels = await enter(aclosing(ChannelPool(trust)))
        borrower = Borrower(engine, transports, channels, settings.prefill_queue_timeout)
        worker = Worker(
            card, engine, loaded.backend, transports, WorkerStatus(card.id, role), drain
        )
        engine.kv_connector = Gatherer(borrower, tiers)
        decoder = _add_services(server, worker, loaded.text_files, reporter, tracer)
        stack.enter_context(worker.standing.heard_by(partial(lifeline.report_status, card.id)))
        await enter(_watched(worker, decoder, loaded.slot, settings.drain_timeout))
        await enter(registered(settings, trust, discovery, card, server, reporter))
        _log_start(card, loaded)
        yield worker


def _watched(
    worker: Worker, decoder: DecoderService, slot: HostSlot | None, drain_timeout_s: float
) -> AbstractAsyncContextManager[None]:
    standing = worker.standing

    async def finish() -> None:
        if slot:
            slot.note_draining()
        standing.begin_draining()
        await decoder.sessions.dismissed()
        await worker.engine.wait_until_idle()

    return in_background(
        worker.engine.step_thread.watch(standing.note_stuck),
        standing.require_recovery(),
        worker.drain.carry_out(finish, drain_timeout_s),
    )


@contextmanager
def _open_tiers(settings: TierSection, role: Role, engine: BuiltinEngine) -> Iterator[list[Tier]]:
    with ExitStack() as stack:
        tiers = []
        if settings.host_cache_size:
            tiers.append(Tier(HostStore(), settings.host_cache_size, engine))
        if settings.disk_cache_dir:
            store = stack.enter_context(open_disk_store(settings.disk_cache_dir, role))
            tiers.append(Tier(store, settings.disk_cache_size, engine))
        engine.on_ended += [tier.save_later for tier in tiers]
        yield tiers


def _add_services(
    server: grpc.aio.Server,
    worker: Worker,
    text_files: TextFiles,
    reporter: Reporter,
    tracer: Tracer,
) -> DecoderService:
    id_, engine, transports = worker.card.id, worker.engine, worker.transports
    common = WorkerService(id_, text_files, reporter, worker.standing, worker.drain)
    decoder = DecoderService(Generator(engine), Sessions(id_, worker.standing, tracer))
    lender = LenderService(id_, engine, transports, PrefillQueue(engine).compute, tracer)
    # The stubs' types do not know of methods that stream through their context.
    stubs.add_WorkerServicer_to_server(common, server)  # type: ignore[arg-type]
    stubs.add_DecoderServicer_to_server(decoder, server)  # type: ignore[arg-type]
    stubs.add_KvTransferServicer_to_server(lender, server)  # type: ignore[arg-type]
    return decoder


def _log_start(card: WorkerCard, loaded: LoadedEngine) -> None:
    if loaded.kernels.warning:
        log.warning("%s", loaded.kernels.warning)
    kernels = "/".join(filter(None, [card.kernels, card.instruction_set]))
    log.info(
        "%s serves %s at %s, on %s kernels, over %s",
        *(card.id, card.model.names[0], card.address, kernels, " or ".join(card.transports)),
    )
    log.info(
        "the KV pool holds %d tokens; the longest sequence is %d (%s)",
        card.num_blocks * card.model.fingerprint.block_size,
        *(card.model.max_model_len, loaded.capacity.limited_by),
    )
