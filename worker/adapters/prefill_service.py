"""The `Prefiller` gRPC service: computes a prompt on a vLLM server that sends the KV itself."""

import asyncio
from dataclasses import dataclass

import grpc

from baton.protos import worker_pb2 as pb
from baton.runtime.cards import WorkerId
from baton.runtime.errors import BatonError
from baton.runtime.rpc import heartbeats, wire
from baton.runtime.rpc.server import RpcContext, ignore_disconnect, require_worker_id
from baton.runtime.telemetry.tracing import Tracer
from baton.worker.adapters.engine import ExternalEngine


@dataclass(frozen=True, slots=True)
class PrefillerService:
    worker_id: WorkerId
    engine: ExternalEngine
    tracer: Tracer

    async def Prefill(self, start: pb.Start, context: RpcContext) -> None:
        await require_worker_id(context, self.worker_id)
        with (
            self.tracer.serving("lend", start.request.id, start.trace) as span,
            ignore_disconnect(),
        ):
            span.set_attribute("baton.worker.id", self.worker_id)
            computing = asyncio.create_task(self.engine.prefill(*wire.start_from_wire(start)))
            try:
                while not (await asyncio.wait([computing], timeout=heartbeats.HEARTBEAT_S))[0]:
                    await context.write(pb.Prefilled())
                params, cached_tokens = computing.result()
            except BatonError as error:
                await context.abort(grpc.StatusCode.ABORTED, str(error))
            finally:
                computing.cancel()
            await context.write(pb.Prefilled(params=params, cached_tokens=cached_tokens))
