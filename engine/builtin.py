"""Baton's own engine: the scheduler on the event loop, and a back end on a thread of its own.

Only the loop touches the scheduler and the pool. So they need no locks, and a peer can pin blocks
or a client can cancel without waiting for a long step to end.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import NoReturn

from baton.engine.backend import Backend
from baton.engine.handoff import Landing, Loan, Ticket
from baton.engine.pool import BlockPool
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.runtime.blocks import BlockName, name_prompt, root_name
from baton.runtime.cards import ModelCard
from baton.runtime.errors import one_line
from baton.runtime.events import Load
from baton.runtime.requests import Emit, Output, PromptReport, Request, check_fits

log = logging.getLogger(__name__)

# Fills what it can of a landing, and says where the prompt came from. The engine does the rest.
Gather = Callable[[Landing], Awaitable[PromptReport]]


class BuiltinEngine:
    def __init__(
        self, backend: Backend, card: ModelCard, max_num_seqs: int, max_num_batched_tokens: int
    ) -> None:
        self.card = card
        self.memory = backend.memory
        self._backend = backend
        self._pool = BlockPool(backend.memory.num_blocks)
        self._scheduler = Scheduler(self._pool, max_num_seqs, max_num_batched_tokens)
        self._tickets: dict[Sequence, Ticket] = {}
        self._has_work = asyncio.Event()
        self._has_news = asyncio.Event()

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "engine") as thread:
            while True:
                step = self._scheduler.schedule()
                self._announce()
                if step is None:
                    self._has_work.clear()
                    await self._has_work.wait()
                    continue
                try:
                    tokens = await loop.run_in_executor(thread, self._backend.run, step)
                except Exception as error:
                    log.exception("a step failed, and with it %d sequences", len(step.spans))
                    self._scheduler.fail(one_line(error))
                else:
                    self._scheduler.complete(tokens)

    async def generate(self, request: Request, emit: Emit, gather: Gather | None = None) -> None:
        check_fits(self.card, request.prompt, request.max_tokens)
        sequence = await self._sequence(list(request.prompt), request.cache_salt)
        sequence.request, sequence.borrows = request, gather is not None
        with self._scheduled(sequence) as ticket:
            report: PromptReport | None = await self._prefill(ticket, gather)
            num_sent = len(request.prompt)
            while True:
                tokens, num_sent = sequence.tokens[num_sent:], len(sequence.tokens)
                emit(Output(request.id, tokens, sequence.finish_reason, prompt=report))
                if sequence.finish_reason:
                    return
                report = None
                await ticket.longer_than(num_sent)

    @asynccontextmanager
    async def lend(self, tokens: list[int], cache_salt: str, compute: bool) -> AsyncIterator[Loan]:
        """The whole blocks of `tokens`. Without `compute`, only those that exist now."""
        check_fits(self.card, tokens, max_tokens=0)
        sequence = await self._sequence(tokens, cache_salt)
        if not compute:
            del sequence.names[len(self._pool.match(sequence.names)) :]
        sequence.tokens = tokens[: len(sequence.names) * sequence.block_size]
        with self._scheduled(sequence) as ticket:
            yield Loan(ticket)

    def load(self) -> Load:
        return Load(
            running=self._scheduler.num_admitted,
            waiting=self._scheduler.num_waiting,
            free_blocks=self._pool.num_free,
            cached_blocks=self._pool.num_cached,
            used_blocks=self._pool.num_used,
            quarantined_blocks=self._pool.num_quarantined,
            steps=self._scheduler.num_steps,
            preemptions=self._scheduler.num_preemptions,
        )

    def cached_names(self) -> list[BlockName]:
        return self._pool.names()

    def take_cache_changes(self) -> tuple[list[BlockName], list[BlockName]]:
        return self._pool.take_changes()

    async def changed(self) -> None:
        await self._has_news.wait()
        self._has_news.clear()

    async def _sequence(self, tokens: list[int], cache_salt: str) -> Sequence:
        fingerprint = self.card.fingerprint
        root = root_name(fingerprint, cache_salt)
        names = await name_prompt(root, tokens, fingerprint.block_size)
        return Sequence(tokens, fingerprint.block_size, root, names)

    @contextmanager
    def _scheduled(self, sequence: Sequence) -> Iterator[Ticket]:
        ticket = self._tickets[sequence] = Ticket(sequence)
        self._scheduler.add(sequence)
        self._wake()
        try:
            yield ticket
        finally:
            del self._tickets[sequence]
            self._scheduler.remove(sequence)
            self._wake()

    async def _prefill(self, ticket: Ticket, gather: Gather | None) -> PromptReport:
        """Everything up to the first token."""
        sequence, num_prompt_tokens = ticket.sequence, len(ticket.sequence.tokens)
        queued_at = time.perf_counter()
        await ticket.admitted()
        admitted_at = borrowed_at = time.perf_counter()
        report = PromptReport(cached_tokens=sequence.num_cached or 0)
        if gather and sequence.state is State.BORROWING:
            report = await gather(Landing(sequence, self._scheduler, self._wake))
            self._scheduler.end_borrow(sequence)
            self._wake()
            borrowed_at = time.perf_counter()
        await ticket.longer_than(num_prompt_tokens)
        return replace(
            report,
            queue_ms=1000 * (admitted_at - queued_at),
            borrow_ms=1000 * (borrowed_at - admitted_at),
            compute_ms=1000 * (time.perf_counter() - borrowed_at),
        )

    def _wake(self) -> None:
        self._has_work.set()
        self._announce()

    def _announce(self) -> None:
        self._has_news.set()
        for sequence in self._scheduler.take_changed():
            if ticket := self._tickets.get(sequence):
                ticket.changed.set()
