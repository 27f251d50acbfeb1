"""Sets up an embed worker, which embeds or reranks and keeps no KV cache."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import grpc

from baton.protos.worker_pb2_grpc import add_EncoderServicer_to_server
from baton.runtime.cards import WorkerCard
from baton.runtime.tasks import in_background
from baton.task_worker.encoders.loading import LoadedEncoder
from baton.task_worker.service import EncoderService
from baton.wiring.workers.lifecycle import Worker, WorkerParts
from baton.worker.frontend_streams import FrontendStreams


@asynccontextmanager
async def run(worker: Worker, loaded: LoadedEncoder) -> AsyncIterator[None]:
    engine = loaded.engine

    def add_services(server: grpc.aio.Server, streams: FrontendStreams) -> None:
        add_EncoderServicer_to_server(EncoderService(engine, streams), server)  # type: ignore[arg-type]

    make_card = partial(
        WorkerCard,
        model=loaded.card,
        engine="builtin",
        kernels=loaded.kernels.name,
        instruction_set=loaded.kernels.instruction_set,
        transports=(),
        num_blocks=0,
        sends_kv_events=False,
        handoff="none",
        capabilities=(),
    )
    parts = WorkerParts(
        engine,
        loaded.text_files,
        make_card,
        add_services,
        f"for inputs of up to {loaded.card.max_model_len} tokens",
        has_fixed_role=True,
        step_thread=engine.step_thread,
    )
    async with in_background(engine.run()), worker.register(parts):
        yield
