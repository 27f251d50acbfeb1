"""Baton's own engine. The scheduler runs on the event loop, and each step on another thread.

Only the event loop touches the scheduler and the block pool, so they need no locks. A peer can pin
blocks, and a client can cancel, without waiting for a long step to end.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import replace
from typing import NoReturn

from baton.engine.backend import Backend, explain_not_finite
from baton.engine.block_pool import BlockPool
from baton.engine.cache.spec import CacheSpec
from baton.engine.change_notifier import ChangeNotifier
from baton.engine.handoff import KvConnector, KvLease, ReceiveBuffer, SequenceHandle
from baton.engine.load_report import measure_load
from baton.engine.sampling.logits_processor import LogitsProcessor, needs_logits_processor
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.engine.speculation.speculator import Speculator
from baton.engine.step_loop import StepLoop
from baton.engine.timing_fit import TimingFit
from baton.kernels.cores import CoreShare
from baton.kernels.layout import Pages
from baton.runtime.blocks import BlockHash, hash_prompt, root_hash
from baton.runtime.cards import ModelCard
from baton.runtime.events.reports import WorkerLoad
from baton.runtime.fair_shares import Correction
from baton.runtime.grammars import Grammars
from baton.runtime.requests import UNPLANNED, Emit, Output, PromptReport, Request, Route, check_fits
from baton.runtime.tasks import in_background
from baton.runtime.telemetry import tracing
from baton.runtime.thinking import BudgetEnforcer
from baton.runtime.timing import StepWork, Timing, now_ms

_POLL_S = 0.02


class BuiltinEngine:
    def __init__(
        self,
        backend: Backend,
        card: ModelCard,
        grammars: Grammars,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        cores: CoreShare | None = None,
        speculator: Speculator | None = None,
        step_times: list[tuple[StepWork, float]] | None = None,
    ) -> None:
        """`step_times` is an earlier result of `backend.calibrate`, which then need not run."""
        self.card, self.notifier = card, ChangeNotifier()
        self.memory, self.ranks = backend.memory, backend.ranks
        layout, counts = self.ranks.layout, self.ranks.page_counts
        sizes = max_num_batched_tokens, layout.token_bytes, backend.expert_share
        resume_shape = counts.state * layout.block_size, layout.window_size, counts.window_block
        self.step_times = step_times or backend.calibrate()
        self.timing_fit = TimingFit(self.step_times, *sizes, resume_shape)
        # Called with what is worth keeping of each sequence that ends, and each entry's pages.
        self.on_ended: list[Callable[[dict[BlockHash, int]], None]] = []
        self.kv_connector: KvConnector | None = None
        self._grammars = grammars
        # A pool of its own, so that slow grammars cannot use up the default executor.
        self._compilers = ThreadPoolExecutor(2, "grammar")
        self._pool = BlockPool(self.ranks.num_blocks)
        limits = max_num_seqs, max_num_batched_tokens, self.ranks.split.pipeline
        spec = CacheSpec.of(layout, self.ranks.split, max_num_batched_tokens)
        self._scheduler = Scheduler(self._pool, *limits, explain_not_finite(layout), spec)
        self._cache = self._scheduler.cache
        self._handles: dict[Sequence, SequenceHandle] = {}
        self._steps = StepLoop(
            backend, self._scheduler, self.timing_fit, cores, speculator, self._publish_changes
        )
        self.step_thread = self._steps.thread

    async def run(self) -> NoReturn:
        with closing(self.step_thread), ExitStack() as stack:
            stack.callback(self.ranks.shut_down)
            if speculator := self._steps.speculator:
                stack.callback(speculator.close)
            async with in_background(self.ranks.watch()):
                await self._steps.run()

    async def generate(self, request: Request, emit: Emit, route: Route = UNPLANNED) -> None:
        known = request.known_tokens()
        check_fits(self.card, known, max(1, request.max_tokens - len(request.output)))
        sequence = await self._make_sequence(known, request.cache_salt)
        sequence.id, sequence.request = request.id, request
        sequence.logits_processor = processor = await self._make_logits_processor(request)
        if budget := request.thinking_budget:
            decode = self._grammars.vocabulary().decode_str
            sequence.budget_enforcer = BudgetEnforcer(budget, decode)
        with self._scheduled(sequence, route) as handle:
            report: PromptReport | None = await self._prefill(handle, route)
            num_sent = request.num_known
            with tracing.span("decode"):
                while True:
                    tokens, num_sent = sequence.tokens[num_sent:], len(sequence.tokens)
                    scores = processor.take_scores(len(tokens), bool(report)) if processor else None
                    finish_reason = sequence.finish_reason
                    output = Output(request.id, tokens, finish_reason, None, report, scores)
                    output.proposed, output.accepted = sequence.take_guess_counts()
                    emit(output)
                    if finish_reason:
                        return
                    report = None
                    await handle.longer_than(num_sent)

    def pause(self, request_id: str) -> None:
        for sequence in self._handles:
            if sequence.request and sequence.id == request_id:
                self._scheduler.pause(sequence)
        self._wake()

    def correct_shares(self, corrections: Iterable[Correction]) -> None:
        for correction in corrections:
            self._scheduler.fairness.correct(correction)

    async def wait_until_idle(self) -> None:
        while self._handles:  # noqa: ASYNC110 (polling keeps this off the request path)
            await asyncio.sleep(_POLL_S)

    @asynccontextmanager
    async def lease_cached(
        self,
        tokens: list[int],
        cache_salt: str,
        expected_tokens: int = 0,
        on_wait: Callable[[], Awaitable[None]] | None = None,
    ) -> AsyncIterator[KvLease]:
        """Lease the blocks of a prefix that are cached. This never queues.

        It first waits for a running sequence that is computing the first `expected_tokens`.
        """
        sequence = await self._make_sequence(tokens, cache_salt)
        while self._scheduler.promise(sequence.hashes[: expected_tokens // sequence.block_size]):
            if on_wait:
                await on_wait()
            await asyncio.sleep(_POLL_S)
        del sequence.hashes[self._cache.find(sequence.hashes).point :]
        del sequence.tokens[len(sequence.hashes) * sequence.block_size :]
        with self._scheduled(sequence, UNPLANNED) as handle:
            yield KvLease(handle, self._cache)

    @asynccontextmanager
    async def lease_computed(
        self, request_id: str, tokens: list[int], cache_salt: str, route: Route = UNPLANNED
    ) -> AsyncIterator[KvLease]:
        """Lease every whole block of a prefix, fetching or computing those that are missing."""
        check_fits(self.card, tokens, max_tokens=0)
        sequence = await self._make_sequence(tokens, cache_salt)
        del sequence.tokens[len(sequence.hashes) * sequence.block_size :]
        sequence.id = request_id
        with self._scheduled(sequence, route) as handle:
            async with in_background(self._prefill(handle, route)):
                yield KvLease(handle, self._cache)

    @contextmanager
    def pinned(self, hashes: Iterable[BlockHash]) -> Iterator[dict[BlockHash, Pages]]:
        """Pin those of the entries that are cached, and give the pages of each."""
        cached = [each for each in hashes if each in self._pool]
        self._pool.pin(blocks := self._pool.match(cached))
        try:
            yield dict(zip(cached, map(self._pool.pages_of, blocks), strict=True))
        finally:
            self._pool.release(blocks)
            self._wake()

    def load(self) -> WorkerLoad:
        times_ms = now_ms(), self.step_thread.end_ms
        speculation = self._steps.speculation.recent()
        return measure_load(self._scheduler, self.timing(), *times_ms, speculation)

    def timing(self) -> Timing:
        return self.timing_fit.timing()

    def cached_hashes(self) -> list[BlockHash]:
        return self._pool.hashes()

    def take_cache_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        return self._pool.take_changes()

    async def _make_logits_processor(self, request: Request) -> LogitsProcessor | None:
        if not request.grammar:
            return LogitsProcessor(request, None) if needs_logits_processor(request) else None
        return await asyncio.wrap_future(
            self._compilers.submit(LogitsProcessor.of, request, self._grammars)
        )

    async def _make_sequence(self, tokens: list[int], cache_salt: str) -> Sequence:
        fingerprint = self.card.fingerprint
        root = root_hash(fingerprint, cache_salt)
        hashes = await hash_prompt(root, tokens, fingerprint.block_size)
        return Sequence(tokens, fingerprint.block_size, root, hashes, cache_salt=cache_salt)

    @contextmanager
    def _scheduled(self, sequence: Sequence, route: Route) -> Iterator[SequenceHandle]:
        """Keep a sequence in the scheduler. Leaving the block releases its KV blocks."""
        handle = self._handles[sequence] = SequenceHandle(sequence)
        if self.kv_connector:
            missing = sequence.reusable_hashes[self._cache.find(sequence.reusable_hashes).point :]
            sequence.fetches_kv = bool(missing) and self.kv_connector.may_have(missing[0], route)
        sequence.apply_route(route, now_ms())
        self.notifier.note_arrival(sequence.id)
        self._scheduler.add(sequence)
        self._wake()
        try:
            yield handle
        finally:
            del self._handles[sequence]
            if self.on_ended:
                self._offer_to_tiers(sequence)
            self._scheduler.remove(sequence)
            self._wake()
            self.notifier.note_end()

    def _offer_to_tiers(self, sequence: Sequence) -> None:
        names = self._cache.worth_keeping(sequence)
        pairs = zip(names, self._pool.match(names), strict=False)
        sizes = {name: len(self._pool.pages_of(entry)) for name, entry in pairs}
        for listener in self.on_ended:
            listener(sizes)

    async def _prefill(self, handle: SequenceHandle, route: Route) -> PromptReport:
        """Queue, fetch and compute, up to a request's first token or a lease's last block."""
        sequence, report = handle.sequence, PromptReport()
        num_prompt_tokens = len(sequence.tokens)
        with tracing.span("queue"):
            await handle.admitted()
        num_present = sequence.num_cached or 0
        if self.kv_connector and sequence.state is State.RECEIVING:
            buffer = ReceiveBuffer(sequence, self._scheduler, self._wake)
            with tracing.span("gather"):
                report = await self.kv_connector.fill(buffer, route)
            num_present = sequence.num_computed
            buffer.close()
        gathered_ms = now_ms()
        with tracing.span("prefill") as span:
            span.set_attribute("baton.tokens.computed", num_prompt_tokens - num_present)
            await handle.prefilled()
        return replace(
            report,
            cached_tokens=sequence.num_cached or 0,
            queue_ms=handle.admitted_ms - handle.arrived_ms,
            gather_ms=gathered_ms - handle.admitted_ms,
            compute_ms=handle.prefilled_ms - gathered_ms,
        )

    def _wake(self) -> None:
        self._steps.wake()
        self._publish_changes()

    def _publish_changes(self) -> None:
        """Wake the reporter, and the coroutine of each sequence that has changed."""
        self.notifier.note_change()
        for sequence in self._scheduler.take_changed():
            if handle := self._handles.get(sequence):
                handle.changed.set()
