"""Sets up a prefill or decode worker on Baton's own engine. Both roles run the same services."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial

import grpc

from baton.decode_worker.kv_connector import TieredKvConnector
from baton.decode_worker.kv_receiver import KvReceiver
from baton.decode_worker.service import DecodeService
from baton.engine.loading.devices import max_seqs
from baton.engine.loading.loader import LoadedEngine
from baton.kvtransfer.choice import open_transports
from baton.kvtransfer.disk_store import open_disk_store
from baton.kvtransfer.store import HostStore
from baton.prefill_worker.kv_sender import KvSender
from baton.prefill_worker.service import KvTransferService
from baton.protos import worker_pb2_grpc as stubs
from baton.runtime.cards import WorkerCard
from baton.runtime.model_files.locate import default_names
from baton.runtime.rpc.client import ChannelPool
from baton.runtime.settings.commands import KvWorkerSettings
from baton.runtime.tasks import in_background
from baton.wiring.workers.lifecycle import Worker, WorkerParts
from baton.worker.frontend_streams import FrontendStreams
from baton.worker.tier import Tier

log = logging.getLogger(__name__)


@asynccontextmanager
async def run(
    worker: Worker, settings: KvWorkerSettings, loaded: LoadedEngine
) -> AsyncIterator[None]:
    engine, kernels, trust = loaded.engine, loaded.kernels, worker.trust
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        stack.callback(engine.ranks.shut_down)
        hosts = settings.host, worker.advertised_host
        opening = open_transports(settings.kv_transport, engine.memory, *hosts, trust)
        opened = stack.enter_context(opening)
        transports = {n: each for n, each in opened.items() if engine.ranks.supports_transport(n)}
        tiers = []
        if settings.host_cache_size:
            tiers.append(Tier(HostStore(), settings.host_cache_size, engine))
        if settings.disk_cache_dir:
            store = stack.enter_context(open_disk_store(settings.disk_cache_dir, worker.role))
            tiers.append(Tier(store, settings.disk_cache_size, engine))
        engine.on_ended += [tier.save_later for tier in tiers]
        await enter(in_background(engine.run(), *(tier.run() for tier in tiers)))
        channels = await enter(aclosing(ChannelPool(trust)))
        patience_s, is_on_gpu = settings.prefill_queue_timeout, kernels.name == "triton"
        receiver = KvReceiver(engine, transports, channels, patience_s, is_on_gpu)
        engine.kv_connector = TieredKvConnector(tiers, receiver)

        def add_services(server: grpc.aio.Server, streams: FrontendStreams) -> None:
            decoder, sender = (
                DecodeService(engine, streams),
                KvSender(engine, transports, is_on_gpu),
            )
            transfer = KvTransferService(streams.worker_id, engine, sender, streams.tracer)
            stubs.add_DecoderServicer_to_server(decoder, server)  # type: ignore[arg-type]
            stubs.add_KvTransferServicer_to_server(transfer, server)  # type: ignore[arg-type]

        speculation = settings.speculative_config
        make_card = partial(
            WorkerCard,
            model=engine.card,
            engine=settings.engine,
            kernels=kernels.name,
            instruction_set=kernels.instruction_set,
            transports=tuple(transports),
            num_blocks=loaded.capacity.num_blocks,
            sends_kv_events=settings.kv_events_config.enable_kv_cache_events,
            max_num_seqs=max_seqs(settings),
            max_num_batched_tokens=engine.timing().step_tokens,
            speculative_method=speculation.chosen_method,
            draft_model=speculation.model and default_names(speculation.model)[-1],
        )
        kernel_name = "/".join(filter(None, [kernels.name, kernels.instruction_set]))
        with_draft = f" with the draft {speculation.model}" if speculation.model else ""
        with_draft += " with its prediction head" * (speculation.method == "mtp")
        parts = WorkerParts(
            engine,
            loaded.text_files,
            make_card,
            add_services,
            f"on {kernel_name} kernels{with_draft}, over {' or '.join(transports)}",
            tiers=tiers,
            step_thread=engine.step_thread,
            wait_until_idle=engine.wait_until_idle,
            host_slot=loaded.slot,
        )
        if kernels.warning:
            log.warning("%s", kernels.warning)
        await enter(worker.register(parts))
        log.info(
            "the KV pool holds %d tokens in %s; the longest sequence is %d (%s)",
            loaded.capacity.pool_tokens,
            engine.memory.layout.dtype,
            *(engine.card.max_model_len, loaded.capacity.limited_by),
        )
        yield
