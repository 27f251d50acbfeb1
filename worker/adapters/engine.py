"""A server of another project, behind the `Engine` seam."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import NoReturn

from baton.engine.change_notifier import ChangeNotifier
from baton.runtime.blocks import BlockHash, hash_prompt, root_hash
from baton.runtime.cards import ModelCard
from baton.runtime.errors import EngineError, RequestError, Unavailable
from baton.runtime.events.reports import WorkerLoad
from baton.runtime.requests import (
    UNPLANNED,
    Emit,
    Output,
    PromptReport,
    Request,
    Route,
    Sampling,
    Scores,
    check_fits,
)
from baton.runtime.tasks import in_background
from baton.runtime.telemetry import tracing
from baton.runtime.timing import Timing, now_ms
from baton.worker.adapters.cache_mirror import CacheMirror
from baton.worker.adapters.dialect import Chunk, ContextFull, Dialect
from baton.worker.adapters.kv_events import KvEvents
from baton.worker.adapters.load_tracker import Entry, LoadTracker
from baton.worker.adapters.prefill_client import PrefillClient
from baton.worker.adapters.resuming import Resumption
from baton.worker.adapters.server import Loading, Server, Silent

log = logging.getLogger(__name__)

_POLL_S = 0.5
_STALL_S = 120.0  # With no step, while a reply is due. A long prompt on a CPU makes slow steps.
_MOST_OVERFLOWS = 4  # For one request. The server's other clients could cause any number.
_TRIAL_PROMPTS = 4, 4, 96  # In tokens. The very first is often slow.


class ExternalEngine:
    def __init__(self, server: Server, dialect: Dialect, card: ModelCard) -> None:
        self.card, self.facts, self.notifier = card, dialect.facts, ChangeNotifier()
        self.prefill_client: PrefillClient | None = None  # The worker sets it before it serves.
        self._server, self._dialect = server, dialect
        self._ledger, self._mirror = LoadTracker(dialect.facts), CacheMirror(card.fingerprint)
        self._has_ended = asyncio.Event()
        self._loss = asyncio.Queue[Unavailable]()
        self._heard_ms = 0.0

    async def run(self) -> NoReturn:
        """Raises `Unavailable` if the server is lost. Its requests get no error, so they move."""
        jobs = [self._watch_health(), self._watch_gauges(), self._watch_progress()]
        if source := self.facts.kv_events:
            jobs.append(KvEvents(source, self._mirror, self.notifier.note_change).follow())
        async with in_background(*jobs):
            raise await self._loss.get()

    async def calibrate(self, tokens: list[int]) -> None:
        """Time a few requests, made of these tokens in an order that no cache has.

        The replies repeat the first, which must be whole characters, or llama-server could fail.
        """
        for length in _TRIAL_PROMPTS:
            prompt = random.choices(tokens, k=min(length, self.card.max_model_len // 2))
            trial = Request("trial", prompt, Sampling(0), 3, logit_bias={tokens[0]: 100})
            await self.generate(trial, lambda _: None)
        self.notifier.take_arrivals()
        self._ledger.is_calibrated = True

    async def generate(self, request: Request, emit: Emit, route: Route = UNPLANNED) -> None:
        check_fits(
            self.card, request.known_tokens(), max(1, request.max_tokens - len(request.output))
        )
        if lacking := set(request.needs()).difference(self.facts.capabilities):
            raise RequestError(f"this engine does not take {min(lacking)}")
        if not request.output:
            counts = route.cached_tokens, len(request.prompt), self.facts.block_size
            self._ledger.demand = self._ledger.demand.plus(*counts)
        resumption = Resumption(request)
        async with self._in_hand(resumption.request, route, is_stream=True) as entry:
            report = PromptReport()
            if route.prefill and self.prefill_client:
                entry.is_remote = True
                with tracing.span("gather"):
                    handoff, report = await self.prefill_client.prefill(resumption.request, route)
                report = replace(report, gather_ms=now_ms() - entry.since_ms)
                try:
                    if handoff:
                        await self._relay(resumption, entry, handoff, report, emit)
                        return
                except EngineError as error:
                    if entry.is_replying:
                        raise
                    report = PromptReport(fallback=str(error), gather_ms=report.gather_ms)
                log.warning("the request falls back to local prefill: %s", report.fallback)
                entry.is_remote = entry.is_undisturbed = False
                entry.cached_tokens = 0
            await self._relay_in_turn(request, entry, report, emit)

    async def prefill(self, request: Request, route: Route) -> tuple[str, int]:
        """The handoff for another server, and the tokens that were cached."""
        check_fits(self.card, request.prompt, max_tokens=1)
        async with self._in_hand(request, route, is_stream=False) as entry:
            handoff = await self._dialect.prefill(request)
            self._ledger.note_tokens(entry, 1, now_ms())
            return handoff, entry.cached_tokens if self.facts.kv_events else 0

    def pause(self, request_id: str) -> None:
        """Does nothing: the server cannot send a request's KV, so the frontend cancels it."""

    async def wait_until_idle(self) -> None:
        while self._ledger.entries:
            self._has_ended.clear()
            await self._has_ended.wait()

    def load(self) -> WorkerLoad:
        return self._ledger.load(now_ms(), len(self._mirror))

    def timing(self) -> Timing:
        return self._ledger.fit.timing()

    def cached_hashes(self) -> list[BlockHash]:
        return self._mirror.names()

    def take_cache_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        return self._mirror.changes.take()

    @asynccontextmanager
    async def _in_hand(
        self, request: Request, route: Route, is_stream: bool
    ) -> AsyncIterator[Entry]:
        """If the server is lost within, this waits to be cancelled."""
        cached, fingerprint = route.cached_tokens, self.card.fingerprint
        if self.facts.kv_events:
            root = root_hash(fingerprint, request.cache_salt)
            names = await hash_prompt(root, request.prompt, fingerprint.block_size)
            cached = self._mirror.expect(request.prompt, names) * (not request.scores_prompt)
        entry = Entry(
            request.id, len(request.prompt), cached, is_stream, now_ms(), request.max_tokens
        )
        self.notifier.note_arrival(request.id)
        try:
            with self._ledger.holding(entry):
                await self._await_room(entry)
                try:
                    yield entry
                except EngineError:  # A dying vLLM fails its requests first.
                    await self._server.check_health()
                    raise
                except Loading as refusal:  # If it is healthy, the 503 was for this one alone.
                    await self._server.check_health()
                    raise EngineError(f"the engine turned it away: {refusal}") from refusal
        except Unavailable as loss:
            self._loss.put_nowait(loss)
            await asyncio.Future()
        finally:
            self.notifier.note_end()
            self._has_ended.set()

    async def _await_room(self, entry: Entry) -> None:
        while not self._ledger.has_room_for(entry):
            entry.is_undisturbed = False
            self._has_ended.clear()
            await self._has_ended.wait()

    async def _relay_in_turn(
        self, request: Request, entry: Entry, report: PromptReport, emit: Emit
    ) -> None:
        """If replies overflow a shared context, each goes on once all that it may need fits."""
        output = list(request.output)

        def note(new: Output) -> None:
            output.extend(new.tokens)
            emit(new)

        for num_overflows in range(_MOST_OVERFLOWS + 1):
            resumption = Resumption(replace(request, output=list(output)))
            if num_overflows:
                entry.claim_all(len(resumption.request.prompt), resumption.request.max_tokens)
                await self._await_room(entry)
            unsent = report if len(output) == len(request.output) else None
            try:
                await self._relay(resumption, entry, None, unsent, note)
                break
            except ContextFull:
                if num_overflows == _MOST_OVERFLOWS:
                    raise

    async def _relay(
        self,
        resumption: Resumption,
        entry: Entry,
        handoff: str | None,
        report: PromptReport | None,
        emit: Emit,
    ) -> None:
        request, entry.since_ms = resumption.request, (began_ms := now_ms())
        is_scored = request.num_logprobs is not None or request.scores_prompt
        async with aclosing(self._dialect.stream(request, handoff)) as chunks:
            async for chunk in chunks:
                self._heard_ms = now_ms()
                if chunk.tokens:
                    if not entry.is_replying:
                        self.notifier.note_change()
                        if chunk.cached_tokens is not None:
                            entry.cached_tokens = chunk.cached_tokens
                    self._ledger.note_tokens(entry, len(chunk.tokens), self._heard_ms)
                new = resumption.new_part(chunk)
                if not (new.tokens or new.finish_reason):
                    continue
                if is_scored:
                    _check_scores(
                        new, (len(request.prompt) - 1) * bool(report and request.scores_prompt)
                    )
                if report:
                    report = replace(report, compute_ms=self._heard_ms - began_ms)
                    # Without word from the server, the entry's figure is only the router's guess.
                    if not handoff and (self.facts.kv_events or new.cached_tokens is not None):
                        report = replace(report, cached_tokens=entry.cached_tokens)
                    tracing.add_span("prefill", began_ms, self._heard_ms, {})
                    began_ms = self._heard_ms
                scores = Scores(new.scores, new.prompt_scores) if is_scored else None
                emit(Output(request.id, new.tokens, new.finish_reason, None, report, scores))
                report = None
        tracing.add_span("decode", began_ms, now_ms(), {})

    async def _watch_health(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_S)
            asked_ms = now_ms()
            try:
                await self._server.check_health()
            except EngineError as error:
                raise Unavailable(str(error)) from error
            except Silent:
                if self._heard_ms < asked_ms:  # Otherwise it is only busy.
                    raise

    async def _watch_progress(self) -> NoReturn:
        """Time is counted in polls, so that a pause of this process is not the server's."""
        seen, still_s = (0.0, 0), 0.0
        while still_s < _STALL_S:
            await asyncio.sleep(_POLL_S)
            is_due = any(entry.is_replying for entry in self._ledger.entries)
            latest = self._heard_ms, self._ledger.num_steps
            seen, still_s = latest, (still_s + _POLL_S if is_due and latest == seen else 0.0)
        raise Unavailable(f"its replies have had no token for {_STALL_S:.0f} s")

    async def _watch_gauges(self) -> NoReturn:
        ledger = self._ledger
        while True:
            num_ended = ledger.num_entered - len(ledger.entries)
            await asyncio.sleep(_POLL_S)  # A request that ends within this may yet be counted.
            with suppress(EngineError, Unavailable):  # Its health is judged elsewhere.
                gauges = await self._dialect.gauges()
                ledger.note_gauges(gauges, num_own=ledger.num_entered - num_ended)
                self.notifier.note_change()


def _check_scores(chunk: Chunk, num_of_prompt: int) -> None:
    """Logprobs are matched to tokens by their places, and clients add them up."""
    given, needed = len(chunk.prompt_scores), num_of_prompt
    if given == needed:
        given, needed = len(chunk.scores), len(chunk.tokens)
    if given != needed:
        raise EngineError(f"the engine gave {given} logprobs for {needed} tokens")
