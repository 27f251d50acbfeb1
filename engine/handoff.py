"""The engine's two ends of a borrow: blocks going out, and blocks coming in."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.runtime.errors import EngineError


@dataclass(slots=True)
class Ticket:
    """A scheduled sequence, as the coroutine that owns it sees it."""

    sequence: Sequence
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.sequence.error is not None:
                raise EngineError(self.sequence.error)
            self.changed.clear()
            await self.changed.wait()

    async def admitted(self) -> None:
        await self.until(lambda: self.sequence.num_cached is not None)

    async def longer_than(self, num_tokens: int) -> None:
        await self.until(lambda: len(self.sequence.tokens) > num_tokens)


class Loan:
    """The blocks of a prefix, each pinned from when it is handed out until the loan ends."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._sequence = ticket, ticket.sequence

    @property
    def num_cached_tokens(self) -> int:
        return self._sequence.num_cached or 0

    async def admitted(self) -> None:
        await self._ticket.admitted()

    async def blocks_from(self, index: int) -> list[int]:
        """Wait for finished blocks at `index` and after. Empty when the prefix ends before."""
        sequence = self._sequence
        if index < len(sequence.names):
            await self._ticket.until(lambda: sequence.num_full_blocks > index)
        return sequence.blocks[index : sequence.num_full_blocks]


class Landing:
    """Blocks set aside for the part of a prompt that a peer is to supply."""

    def __init__(self, sequence: Sequence, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        assert sequence.state is State.BORROWING
        self.block_size = sequence.block_size
        self.first_block = sequence.num_full_blocks  # Those before it were here already.
        self._sequence, self._scheduler, self._wake = sequence, scheduler, wake
        self._end_block = len(sequence.reusable_names)

    @property
    def tokens(self) -> list[int]:
        return self._sequence.tokens[: self._end_block * self.block_size]

    @property
    def num_received(self) -> int:
        return self._sequence.num_full_blocks - self.first_block

    @property
    def empty_blocks(self) -> list[int]:
        return self._sequence.blocks[self._sequence.num_full_blocks : self._end_block]

    def accept(self, num_blocks: int) -> None:
        """The first `num_blocks` empty blocks are now filled, and may be used and named."""
        self._scheduler.receive(self._sequence, num_blocks)
        self._wake()

    def quarantine(self, blocks: list[int], until: asyncio.Future[None]) -> None:
        """Keep empty blocks out of use while a read may write them. No timer can stop a read."""

        def lift(_: asyncio.Future[None]) -> None:
            self._scheduler.pool.lift_quarantine(blocks)
            self._wake()

        self._scheduler.pool.quarantine(blocks)
        until.add_done_callback(lift)
