"""The seam above the engine: something that turns requests into outputs."""

from typing import NoReturn, Protocol

from baton.engine.change_notifier import ChangeNotifier
from baton.runtime.blocks import BlockHash
from baton.runtime.cards import ModelCard
from baton.runtime.events.reports import WorkerLoad
from baton.runtime.requests import Emit, Request
from baton.runtime.timing import Timing


class Reported(Protocol):
    """What a worker's reports are made from."""

    notifier: ChangeNotifier

    def load(self) -> WorkerLoad: ...

    def timing(self) -> Timing: ...

    def cached_hashes(self) -> list[BlockHash]: ...

    def take_cache_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The names stored and removed since the last call."""


class Engine(Reported, Protocol):
    """Used from one event loop."""

    card: ModelCard

    async def run(self) -> NoReturn:
        """Do the work. Nothing advances unless this is running."""

    async def generate(self, request: Request, emit: Emit) -> None:
        """Emit outputs, up to one with a finish reason. Cancelling this cancels the request.

        Raises:
            RequestError: The request does not fit this model.
            EngineError: It could not be computed.
        """
