"""One request, from gathering its blocks to its last token."""

from dataclasses import dataclass

from baton.engine.builtin import BuiltinEngine
from baton.runtime.requests import Emit, Request, Route
from baton.worker.gathering import Gatherer


@dataclass(frozen=True, slots=True)
class Generator:
    engine: BuiltinEngine
    gatherer: Gatherer

    async def generate(self, request: Request, route: Route, emit: Emit) -> None:
        await self.engine.generate(request, emit, route, self.gatherer.along(route))

    def pause(self, request_id: str) -> None:
        self.engine.pause(request_id)
