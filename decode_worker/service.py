"""The `Decoder` gRPC service."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from baton.protos import worker_pb2 as pb
from baton.runtime.rpc.server import RpcContext
from baton.worker.sessions import Handler, Sessions


@dataclass(frozen=True, slots=True)
class DecoderService:
    generator: Handler
    sessions: Sessions

    async def Generate(self, commands: AsyncIterator[pb.Commands], context: RpcContext) -> None:
        await self.sessions.serve(self.generator, "generate", commands, context)
