"""The `Decoder` gRPC service."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from baton.decode_worker.generation import Generator
from baton.protos import worker_pb2 as pb
from baton.runtime import rpc, wire
from baton.runtime.requests import Emit
from baton.worker.sessions import Sessions


@dataclass(frozen=True, slots=True)
class DecoderService:
    generator: Generator
    sessions: Sessions

    async def Generate(self, commands: AsyncIterator[pb.Commands], context: rpc.Context) -> None:
        await self.sessions.serve(self, "generate", commands, context)

    async def start(self, start: pb.Start, emit: Emit) -> None:
        await self.generator.generate(*wire.start_from_wire(start), emit)

    def pause(self, request_id: str) -> None:
        self.generator.pause(request_id)
