"""Seeing one request through: plan it, start it, and carry it on when its worker goes.

The tokens that have reached the frontend are the truth. Any decode worker can continue from them.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from baton.frontend import attributes
from baton.frontend.capabilities import capable_workers, require_capable
from baton.frontend.catalog import Catalog, ServedModel
from baton.frontend.failover import Failover
from baton.frontend.history import Record
from baton.frontend.link import Moved, WorkerLink, WorkerLost
from baton.frontend.monitor import Monitor
from baton.frontend.text.pieces import Piece
from baton.frontend.text.reply import ReplyText
from baton.router.plan import Plan, Prompt
from baton.router.routing import Routing
from baton.runtime import tracing
from baton.runtime.blocks import name_prompt, root_name
from baton.runtime.cards import Peer, Role, WorkerId
from baton.runtime.errors import Unavailable
from baton.runtime.requests import Output, Request, Route
from baton.runtime.settings import Settings
from baton.runtime.timing import now_ms

_POLL_S = 0.02  # While a request waits for a worker to come.
_STOPPING = "the frontend is stopping; send the request again"


@dataclass(frozen=True, slots=True)
class _Attempt:
    request: Request
    plan: Plan
    route: Route
    worker: Peer
    link: WorkerLink
    lends_blocks: bool


@dataclass(frozen=True, slots=True)
class Dispatcher:
    catalog: Catalog
    routing: Routing
    monitor: Monitor
    settings: Settings

    async def preview(self, model: ServedModel, request: Request) -> Plan:
        """Nothing is booked, and nothing is refused."""
        prompt = await _prompt(model, request, _first_choices(model, request))
        return await self.routing.plan(prompt, commit=False)

    async def run(
        self,
        model: ServedModel,
        request: Request,
        reply: ReplyText,
        record: Record,
        on_admitted: Callable[[], None] | None,
        shortcut: Callable[[Piece], bool] | None = None,
    ) -> AsyncGenerator[Piece]:
        """A piece for each output, the last with a finish reason. Closing this cancels.

        Without `on_admitted`, the request goes with another that was admitted, and is not refused.
        While the reader waits, later pieces are offered to `shortcut`, and yielded if it declines.
        """

        def to_piece(output: Output) -> Piece:
            piece = reply.push(output)
            watch.heard(output, piece, len(reply.tokens))
            return piece

        failover = Failover(self.settings.max_attempts, model.count_decoders())
        holder: Peer | None = None  # It keeps the request's blocks while `held` is open.
        with self.monitor.watching(request, record) as watch, ExitStack() as held:
            workers = _first_choices(model, request)
            attempt = await self._place(model, request, workers, bool(on_admitted))
            if on_admitted:
                on_admitted()
            while True:
                watch.routed(attempt.plan)
                sent, is_retry = attempt.request, failover.num_losses > 0
                with ExitStack() as running:
                    stream = running.enter_context(
                        attempt.link.start(sent, attempt.route, to_piece, wants_receipt=is_retry)
                    )
                    try:
                        piece = await stream.next()
                        held.close()
                        holder, stream.shortcut = None, shortcut
                        while not piece.finish_reason:
                            yield piece
                            piece = await stream.next()
                        break
                    except Moved:
                        watch.interrupted(attempt.worker.id, "moved")
                        if holder is None and attempt.lends_blocks:
                            holder = attempt.worker
                            held.enter_context(running.pop_all())
                    except WorkerLost as cause:
                        if self.catalog.is_closed:
                            raise Unavailable(_STOPPING) from None
                        watch.interrupted(attempt.worker.id, "lost")
                        has_advanced = len(reply.tokens) > len(sent.output)
                        failover.note_loss(cause, stream.has_receipt, has_advanced)
                rest = _continuation(request, reply, record.attempts + 1)
                model, attempt = await self._place_again(model, rest, failover, holder)
                if attempt.worker == holder:  # It may need the very room that it holds.
                    held.close()
                    holder = None
        yield piece  # Only now: a slow client must not keep a stopped request running.

    async def _place(
        self,
        model: ServedModel,
        request: Request,
        workers: Mapping[WorkerId, Role],
        may_be_refused: bool = False,
    ) -> _Attempt:
        prompt = await _prompt(model, request, workers, may_be_refused)
        while True:
            with tracing.span("route") as span:
                plan = await self.routing.plan(prompt, commit=True)
                tracing.annotate(span, attributes.of_plan(plan))
            chosen = plan.chosen.decode
            if (worker := model.workers.get(chosen)) and worker.link.status.decodes:
                route = plan.route(model.peer, request.priority)
                lends_blocks = worker.card.handoff == "blocks"
                return _Attempt(request, plan, route, worker.card.peer, worker.link, lends_blocks)
            others = {id_: role for id_, role in prompt.workers.items() if id_ != chosen}
            prompt = replace(prompt, workers=others)  # That one went while the plan was made.

    async def _place_again(
        self, model: ServedModel, request: Request, failover: Failover, holder: Peer | None
    ) -> tuple[ServedModel, _Attempt]:
        """Waits for a worker if there is none, as while the only one restarts."""
        timeout_s = self.settings.failover_timeout
        deadline_ms = now_ms() + 1000 * timeout_s
        # With its blocks at hand, a prefill worker has nothing to add. A suspect might kill one.
        decodes_only = (
            failover.is_suspect or request.scores_prompt or bool(holder and request.output)
        )
        while not self.catalog.is_closed:
            model = self.catalog.successor(model)
            longest = model.longest_context()
            if model.count_decoders() >= failover.workers_needed and longest > request.num_known:
                # If only workers with a shorter context are left, the reply ends with theirs.
                max_tokens = min(request.max_tokens, longest - len(request.prompt))
                fitted = replace(request, max_tokens=max_tokens)
                with suppress(Unavailable):
                    workers = _able(model, fitted, decodes_only)
                    return model, _fetching(await self._place(model, fitted, workers), holder)
            if now_ms() >= deadline_ms:
                raise Unavailable(
                    f"the request's worker was lost, and no other could take it "
                    f"within {timeout_s:g} s (--failover-timeout)"
                )
            await asyncio.sleep(_POLL_S)
        raise Unavailable(_STOPPING)


async def _prompt(
    model: ServedModel,
    request: Request,
    workers: Mapping[WorkerId, Role],
    may_be_refused: bool = False,
) -> Prompt:
    tokens = request.known_tokens() if request.output else request.prompt
    names = {
        key: await name_prompt(root_name(key, request.cache_salt), tokens, key.block_size)
        for key in {worker.card.model.fingerprint for worker in model.workers.values()}
    }
    num_left = request.max_tokens - len(request.output)
    return Prompt(
        request.id, len(tokens), num_left, names, workers, request.priority, may_be_refused
    )


def _continuation(request: Request, reply: ReplyText, attempt: int) -> Request:
    """It has waited once already, so it goes before its equals.

    Its id is new, or a late token of an earlier attempt on the same worker could pass for its own.
    """
    id_, priority = f"{request.id}.{attempt}", request.priority - 1
    scores_prompt = request.scores_prompt and not reply.tokens
    return replace(
        request, id=id_, priority=priority, output=list(reply.tokens), scores_prompt=scores_prompt
    )


def _first_choices(model: ServedModel, request: Request) -> dict[WorkerId, Role]:
    require_capable(model, request)
    return _able(model, request, True) if request.scores_prompt else capable_workers(model, request)


def _able(model: ServedModel, request: Request, decodes_only: bool) -> dict[WorkerId, Role]:
    """No quiet ones: when a host freezes, its workers are given up one after another."""
    return {
        id_: role
        for id_, role in capable_workers(model, request).items()
        if model.workers[id_].card.model.max_model_len >= request.most_tokens
        and not model.workers[id_].link.is_quiet
        and (role == "decode" or not decodes_only)
    }


def _fetching(attempt: _Attempt, holder: Peer | None) -> _Attempt:
    """The router leaves out workers that take no new work, and so knows nothing of the holder."""
    if holder in (None, attempt.worker, attempt.route.prefill):
        return attempt
    return replace(attempt, route=replace(attempt.route, prefix_holder=holder))
