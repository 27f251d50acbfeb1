"""Rank 0's hold on the other ranks. A worker with one rank has a crew of none."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import NoReturn

from baton.engine.ranks.control import (
    Listen,
    Listening,
    Progress,
    Range,
    RankChannel,
    Read,
    ReadEnded,
    Run,
)
from baton.kernels.layout import KvLayout
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.split import WHOLE
from baton.kernels.split import Split as Split
from baton.runtime.errors import RankLost, TransferError


class RankGroup:
    def __init__(
        self,
        layout: KvLayout,
        num_blocks: int,
        split: Split = WHOLE,
        links: Sequence[RankChannel] = (),
        shut_down: Callable[[], None] = lambda: None,
    ) -> None:
        """`layout` and `num_blocks` are the whole worker's. `links` go to ranks 1 and up."""
        self.layout, self.num_blocks, self.split = layout, num_blocks, split
        self._links, self.shut_down = links, shut_down
        self._progress = [0] * len(links)
        self._endpoints = [Future[dict[str, bytes]]() for _ in links]
        self._reads: dict[int, Future[None]] = {}
        self._numbers, self._loss = count(), Future[RankLost]()
        self._loss.set_running_or_notify_cancel()
        for index in range(len(links)):
            threading.Thread(None, self._listen, "rank-listen", [index], daemon=True).start()

    @property
    def progress(self) -> int:
        return sum(self._progress)

    def broadcast_step(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Have the others begin a step. Rank 0 must run its steps in the same order."""
        if self._links:
            message = Run(Batch.of(chunks).to_bytes())
            for link in self._links:
                link.send(message)

    def open_transports(self) -> None:
        """Blocks until the others have."""
        for link in self._links:
            link.send(Listen())
        for endpoints in self._endpoints:
            endpoints.result()

    def supports_transport(self, transport: str) -> bool:
        return all(transport in endpoints.result() for endpoints in self._endpoints)

    def endpoints(self, transport: str) -> list[bytes]:
        return [endpoints.result()[transport] for endpoints in self._endpoints]

    def read(
        self, rank: int, transport: str, endpoint: bytes, ranges: Sequence[tuple[int, int, int]]
    ) -> Future[None]:
        """Have another rank read into its pool, as `Transport.read` does."""
        number = next(self._numbers)
        read = self._reads[number] = Future()
        read.set_running_or_notify_cancel()
        self._links[rank - 1].send(
            Read(number, transport, endpoint, [Range(*each) for each in ranges])
        )
        return read

    async def watch(self) -> NoReturn:
        """Raises `RankLost` when one is."""
        raise await asyncio.wrap_future(self._loss)

    def explain(self, symptom: RankLost) -> RankLost:
        """A rank's own word on its failure comes a moment after its peers have felt it."""
        with suppress(TimeoutError):
            return self._loss.result(timeout=0.1)
        return symptom

    def _listen(self, index: int) -> None:
        try:
            while True:
                match self._links[index].receive():
                    case Progress(count):
                        self._progress[index] = count
                    case Listening(endpoints):
                        self._endpoints[index].set_result(endpoints)
                    case ReadEnded(number, None):
                        self._reads.pop(number).set_result(None)
                    case ReadEnded(number, problem):
                        self._reads.pop(number).set_exception(TransferError(problem))
        except RankLost as error:
            with suppress(InvalidStateError):  # Only the first counts.
                self._loss.set_result(error)
            with suppress(InvalidStateError):
                self._endpoints[index].set_exception(error)
