"""Seeing one request through: plan it, start it, and carry it on when its worker goes.

The tokens that have reached the frontend are the truth. Any decode worker of the same version can
continue from them.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from baton.frontend.cluster.capabilities import capable_workers, require_capable
from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.link import Moved, WorkerLost
from baton.frontend.cluster.versions import LinkedWorker, Version
from baton.frontend.dispatch.failover import Failover
from baton.frontend.dispatch.prepare import Rendering
from baton.frontend.dispatch.waiting import STOPPING, await_worker
from baton.frontend.telemetry import attributes
from baton.frontend.telemetry.history import Record
from baton.frontend.telemetry.monitor import Monitor
from baton.frontend.text.output.deltas import OutputDelta
from baton.frontend.text.preprocess import PreparedChoice
from baton.router.plan import RoutingPlan, RoutingRequest
from baton.router.routing import Routing
from baton.runtime.blocks import hash_prompt, root_hash
from baton.runtime.cards import Role, Status, WorkerId
from baton.runtime.errors import Unavailable
from baton.runtime.requests import Output, Request, Route
from baton.runtime.settings.frontend import HttpSection
from baton.runtime.telemetry import tracing


@dataclass(frozen=True, slots=True)
class _Attempt:
    version: Version
    request: Request
    plan: RoutingPlan
    route: Route
    worker: LinkedWorker

    @property
    def lends_blocks(self) -> bool:
        return self.worker.card.handoff == "blocks"

    def can_borrow_from(self, earlier: "_Attempt") -> bool:
        is_elsewhere = earlier.worker.card.id != self.worker.card.id
        return is_elsewhere and earlier.lends_blocks and earlier.version is self.version


@dataclass(slots=True)
class _Sequence:
    """One choice for one prompt, between its attempts."""

    rendering: Rendering[list[PreparedChoice]]
    index: int
    record: Record
    failover: Failover
    may_be_refused: bool
    held: _Attempt | None = None  # It was moved from there, and that worker keeps its blocks.

    @property
    def job(self) -> PreparedChoice:
        return self.rendering.rendered[self.index]


@dataclass(frozen=True, slots=True)
class Dispatcher:
    catalog: Catalog
    routing: Routing
    monitor: Monitor
    settings: HttpSection

    async def preview(self, version: Version, request: Request) -> RoutingPlan:
        """Nothing is booked, and nothing is refused."""
        prompt = await _prompt(version, request, _first_choices(version, request))
        return await self.routing.plan(prompt, commit=False)

    async def run(
        self,
        rendering: Rendering[list[PreparedChoice]],
        index: int,
        record: Record,
        on_admitted: Callable[[], None] | None,
        shortcut: Callable[[OutputDelta], bool] | None = None,
    ) -> AsyncGenerator[OutputDelta]:
        """A piece for each output of a job, the last with a finish reason. Closing this cancels.

        Without `on_admitted`, the request goes with another that was admitted, and is not refused.
        While the reader waits, later pieces are offered to `shortcut`, and yielded if it declines.
        """

        def to_piece(output: Output) -> OutputDelta:
            if rendering.version is not attempt.version:
                raise Moved("another of its choices has taken the request to another version")
            rendering.finalize()
            piece = reply.push(output)
            watch.heard(output, piece, len(reply.tokens))
            return piece

        failover = Failover(self.settings.max_attempts, len(rendering.version.answering()))
        sequence = _Sequence(rendering, index, record, failover, bool(on_admitted))
        place = partial(self._place, sequence)
        # The stream of `sequence.held` stays open as long as `held` does.
        with self.monitor.watching(sequence.job.request, record) as watch, ExitStack() as held:
            attempt = await await_worker(self.catalog, rendering, record, failover, place)
            sequence.may_be_refused = False
            if on_admitted:
                on_admitted()
            while True:
                sent, reply, is_retry = (
                    attempt.request,
                    sequence.job.processor,
                    failover.num_losses > 0,
                )
                record.version, record.prompt_tokens = attempt.version.id, len(sent.prompt)
                watch.routed(attempt.plan)
                with ExitStack() as running:
                    stream = running.enter_context(
                        attempt.worker.link.start(sent, attempt.route, to_piece, is_retry)
                    )
                    # After the start, or a draining worker that it returns to would be let go.
                    if sequence.held and not attempt.can_borrow_from(sequence.held):
                        held.close()
                        sequence.held = None
                    try:
                        piece = await stream.next()
                        held.close()
                        sequence.held, stream.shortcut = None, shortcut
                        while not piece.finish_reason:
                            yield piece
                            piece = await stream.next()
                        break
                    except Moved:
                        watch.interrupted(attempt.worker.card.id, "moved")
                        if sequence.held is None and rendering.version is attempt.version:
                            sequence.held = attempt
                            held.enter_context(running.pop_all())
                    except WorkerLost as cause:
                        if self.catalog.is_closed:
                            raise Unavailable(STOPPING) from None
                        watch.interrupted(attempt.worker.card.id, "lost")
                        has_advanced = len(reply.tokens) > len(sent.output)
                        failover.note_loss(cause, stream.is_acknowledged, has_advanced)
                attempt = await await_worker(self.catalog, rendering, record, failover, place)
        yield piece  # Only now: a slow client must not keep a stopped request running.

    async def _place(self, sequence: _Sequence) -> _Attempt | None:
        """On the version that it has now, if a worker of that can take it."""
        version = sequence.rendering.version
        for request, workers in _options(version, sequence):
            with suppress(Unavailable):
                attempt = await self._plan(version, request, workers, sequence.may_be_refused)
                return _fetching(attempt, sequence.held)
        return None

    async def _plan(
        self,
        version: Version,
        request: Request,
        workers: Mapping[WorkerId, Role],
        may_be_refused: bool,
    ) -> _Attempt:
        statuses = {id_: version.workers[id_].link.status for id_ in workers}
        prompt = await _prompt(version, request, workers, may_be_refused)
        while True:
            with tracing.span("route") as span:
                plan = await self.routing.plan(prompt, commit=True)
                tracing.annotate(span, attributes.of_plan(plan))
            chosen = plan.chosen.decode
            worker = version.workers.get(chosen)
            if worker and worker.link.status == statuses[chosen] and not worker.link.has_parted:
                route = plan.route(version.peer, request.priority)
                return _Attempt(version, request, plan, route, worker)
            others = {id_: role for id_, role in prompt.workers.items() if id_ != chosen}
            prompt = replace(prompt, workers=others)  # That one went while the plan was made.


def _options(
    version: Version, sequence: _Sequence
) -> Iterator[tuple[Request, Mapping[WorkerId, Role]]]:
    """What to send and who may take it, best first."""
    job, failover, num_attempts = sequence.job, sequence.failover, sequence.record.attempts
    fits_all = version.card.max_model_len >= job.request.most_tokens
    if version.is_ready and fits_all and not num_attempts:
        yield job.request, _first_choices(version, job.request)
    elif len(version.answering()) >= failover.workers_needed:
        request, longest = _continuation(job, num_attempts + 1), version.longest_context()
        # With its blocks at hand, a prefill worker has nothing to add. A suspect might kill one.
        has_blocks = bool(sequence.held and sequence.held.lends_blocks and request.output)
        decodes_only = failover.is_suspect or request.scores_prompt or has_blocks
        if longest > request.num_known:
            # If only workers with a shorter context are left, the reply ends with theirs.
            max_tokens = min(request.max_tokens, longest - len(request.prompt))
            fitted = replace(request, max_tokens=max_tokens)
            yield fitted, _able(version, fitted, decodes_only)
    # When a version's last workers drain together, a reply may leave one and find the next gone.
    has_begun = num_attempts or sequence.rendering.is_final
    if has_begun and not failover.is_suspect and (workers := _draining(version, job.request)):
        yield _continuation(job, num_attempts + 1), workers


async def _prompt(
    version: Version,
    request: Request,
    workers: Mapping[WorkerId, Role],
    may_be_refused: bool = False,
) -> RoutingRequest:
    tokens = request.known_tokens() if request.output else request.prompt
    names = {
        key: await hash_prompt(root_hash(key, request.cache_salt), tokens, key.block_size)
        for key in {worker.card.model.fingerprint for worker in version.workers.values()}
    }
    num_left = request.max_tokens - len(request.output)
    return RoutingRequest(
        request.id, len(tokens), num_left, names, workers, request.priority, may_be_refused
    )


def _continuation(job: PreparedChoice, attempt: int) -> Request:
    """It has waited once already, so it goes before its equals.

    Its id is new, or a late token of an earlier attempt on the same worker could pass for its own.
    """
    request, tokens = job.request, list(job.processor.tokens)
    id_, priority = f"{request.id}.{attempt}", request.priority - 1
    scores_prompt = request.scores_prompt and not tokens
    return replace(request, id=id_, priority=priority, output=tokens, scores_prompt=scores_prompt)


def _first_choices(version: Version, request: Request) -> dict[WorkerId, Role]:
    require_capable(version, request)
    if request.scores_prompt:
        return _able(version, request, decodes_only=True)
    return capable_workers(version, request)


def _able(version: Version, request: Request, decodes_only: bool) -> dict[WorkerId, Role]:
    return {
        id_: role
        for id_, role in capable_workers(version, request).items()
        if _has_room(version.workers[id_], request) and (role == "decode" or not decodes_only)
    }


def _draining(version: Version, request: Request) -> dict[WorkerId, Role]:
    """The draining decode workers that this frontend has not let go yet."""
    return {
        id_: "decode"
        for id_, worker in version.workers.items()
        if worker.link.status == Status("decode", "draining")
        and not worker.link.has_parted
        and _has_room(worker, request)
        and set(request.needs()) <= set(worker.card.capabilities)
    }


def _has_room(worker: LinkedWorker, request: Request) -> bool:
    """No quiet one has: when a host freezes, its workers are given up one after another."""
    return worker.card.model.max_model_len >= request.most_tokens and not worker.link.is_quiet


def _fetching(attempt: _Attempt, held: _Attempt | None) -> _Attempt:
    """The router leaves out workers that take no new work, and so knows nothing of the holder."""
    if not (held and attempt.can_borrow_from(held)):
        return attempt
    if (holder := held.worker.card.peer) == attempt.route.prefill:
        return attempt
    return replace(attempt, route=replace(attempt.route, prefix_holder=holder))
