"""The parts of a worker process, put together. Both roles are this, under different labels."""

import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

import grpc

from baton.decode_worker.generation import Generator
from baton.decode_worker.service import DecoderService
from baton.engine.builtin import BuiltinEngine
from baton.engine.loading import Loaded, load_engine
from baton.kvtransfer.choice import open_transports
from baton.kvtransfer.transport import Transport
from baton.prefill_worker.queue import PrefillQueue
from baton.protos import worker_pb2_grpc as stubs
from baton.runtime import rpc
from baton.runtime.cards import Role, WorkerCard, WorkerId, new_worker_id
from baton.runtime.discovery import Discovery
from baton.runtime.file_discovery import FileDiscovery
from baton.runtime.network import is_wildcard, join_address, listen
from baton.runtime.settings import Settings
from baton.runtime.tasks import in_background
from baton.worker.borrower import Borrower
from baton.worker.lender import LenderService
from baton.worker.reachability import answering
from baton.worker.reporting import Reporter
from baton.worker.service import WorkerService

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Worker:
    card: WorkerCard
    engine: BuiltinEngine
    transports: Mapping[str, Transport]


def prepare_worker(
    settings: Settings, role: Role, on_progress: Callable[[float], None] = lambda _: None
) -> AbstractAsyncContextManager[Worker]:
    """Blocks while it loads the model. The result serves."""
    listen(settings.host, settings.rpc_port, "--rpc-port").close()  # Fail before the long load.
    discovery = FileDiscovery(settings.discovery_folder)
    return _serve(settings, role, load_engine(settings, on_progress), discovery)


@asynccontextmanager
async def _serve(
    settings: Settings, role: Role, loaded: Loaded, discovery: Discovery
) -> AsyncIterator[Worker]:
    engine, reporter = loaded.engine, Reporter(loaded.engine)
    own_host = socket.gethostname() if is_wildcard(settings.host) else settings.host
    host = settings.advertise_host or own_host
    async with AsyncExitStack() as stack:
        transports = stack.enter_context(
            open_transports(settings.kv_transport, engine.memory, settings.host, host)
        )
        channels = await stack.enter_async_context(aclosing(rpc.Channels()))
        await stack.enter_async_context(in_background(engine.run(), reporter.run()))
        server, port = rpc.bind_server(settings.host, settings.rpc_port)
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
        )
        borrower = Borrower(engine, transports, channels, settings.prefill_queue_timeout)
        _add_services(server, card.id, loaded, reporter, borrower)
        await stack.enter_async_context(answering(server, card.peer))
        await stack.enter_async_context(discovery.register(card))
        _log_start(card, loaded)
        yield Worker(card, engine, transports)


def _add_services(
    server: grpc.aio.Server, id_: WorkerId, loaded: Loaded, reporter: Reporter, borrower: Borrower
) -> None:
    engine = loaded.engine
    worker = WorkerService(id_, loaded.text_files, reporter)
    decoder = DecoderService(id_, Generator(engine, borrower).generate)
    lender = LenderService(id_, engine, borrower.transports, PrefillQueue(engine).compute)
    # The stubs' types do not know of methods that stream through their context.
    stubs.add_WorkerServicer_to_server(worker, server)  # type: ignore[arg-type]
    stubs.add_DecoderServicer_to_server(decoder, server)  # type: ignore[arg-type]
    stubs.add_LenderServicer_to_server(lender, server)  # type: ignore[arg-type]


def _log_start(card: WorkerCard, loaded: Loaded) -> None:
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
