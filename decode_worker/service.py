"""The `Decoder` gRPC service."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

from baton.protos import worker_pb2 as pb
from baton.runtime import rpc, wire
from baton.runtime.requests import Emit, Request, Route
from baton.worker.sessions import Sessions


class Generates(Protocol):
    async def generate(self, request: Request, route: Route, emit: Emit) -> None: ...

    def pause(self, request_id: str) -> None: ...


@dataclass(frozen=True, slots=True)
class DecoderService:
    generator: Generates
    sessions: Sessions

    async def Generate(self, commands: AsyncIterator[pb.Commands], context: rpc.Context) -> None:
        await self.sessions.serve(self, "generate", commands, context)

    async def start(self, start: pb.Start, emit: Emit) -> None:
        await self.generator.generate(*wire.start_from_wire(start), emit)

    def pause(self, request_id: str) -> None:
        self.generator.pause(request_id)
