"""One request, from gathering its blocks to its last token."""

from dataclasses import dataclass

from baton.engine.builtin import BuiltinEngine
from baton.protos import worker_pb2 as pb
from baton.runtime.requests import Emit
from baton.runtime.rpc import wire


@dataclass(frozen=True, slots=True)
class Generator:
    engine: BuiltinEngine

    async def start(self, start: pb.Start, emit: Emit) -> None:
        request, route = wire.start_from_wire(start)
        await self.engine.generate(request, emit, route)

    def pause(self, request_id: str) -> None:
        self.engine.pause(request_id)
