"""Running one choice of a generation: ask the router for a plan, and start on its decode worker.

The frontend keeps every token that it has received. After a failover it sends them along with the
prompt, so any decode worker of the same version can continue the reply.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace

from baton.frontend.cluster.capabilities import require_capable
from baton.frontend.cluster.link import Moved, OutputStream, WorkerLink
from baton.frontend.cluster.versions import Version
from baton.frontend.dispatch.failover import Attempt, RequestRunner
from baton.frontend.dispatch.queueing import QueuePlace
from baton.frontend.telemetry import attributes
from baton.frontend.telemetry.monitor import RequestMonitor
from baton.frontend.text.output.deltas import OutputDelta
from baton.frontend.text.preprocess import PreparedChoice
from baton.router.fair_queue import CHARGE_TOKENS
from baton.router.plan import RoutingPlan, RoutingRequest, Share
from baton.router.routing import Routing
from baton.runtime.blocks import hash_prompt, root_hash
from baton.runtime.callers import Caller
from baton.runtime.cards import Role, Status, WorkerId
from baton.runtime.errors import Unavailable
from baton.runtime.requests import Output, Request, Route
from baton.runtime.rpc.wire import start_to_wire
from baton.runtime.telemetry import tracing

Workers = Mapping[WorkerId, Role]  # The workers that the router may choose from.


@dataclass(frozen=True, slots=True)
class RoutedAttempt(Attempt):
    request: Request
    plan: RoutingPlan
    route: Route


@dataclass
class ChoiceRunner(RequestRunner[list[PreparedChoice], RoutedAttempt, OutputDelta]):
    routing: Routing
    place: QueuePlace
    index: int
    admitted: asyncio.Event = field(default_factory=asyncio.Event)  # Set by the first `start`.
    _was_held: bool = field(default=False, init=False)
    _num_charged: int = field(default=0, init=False)  # Of the reply's tokens.

    @property
    def choice(self) -> PreparedChoice:
        return self.prepared.inputs[self.index]

    async def wait_for_turn(self) -> None:
        """A request that must be held is accepted or refused now, and planned when released."""
        if self.index:
            return
        self.place.take()
        if self.place.released.is_set():
            return
        self._was_held, version, request = True, self.prepared.version, self.choice.request
        if version.is_ready:
            workers = _first_attempt_workers(version, request)
            query = await _routing_request(version, request, workers, may_be_refused=True)
            with suppress(Unavailable), self.place.being_judged():
                await self.routing.plan(self._with_share(query, self.place.share), commit=False)
        with self.record.awaiting_worker(), tracing.span("hold"):
            await self.place.released.wait()

    def abandon(self) -> None:
        self.place.leave()

    async def select_worker(self) -> RoutedAttempt | None:
        version = self.prepared.version
        for request, workers in self._candidates(version):
            with suppress(Unavailable):
                return await self._route(version, request, workers)
        return None

    def start(
        self, attempt: RoutedAttempt, monitor: RequestMonitor, wants_ack: bool
    ) -> AbstractContextManager[OutputStream[OutputDelta]]:
        prepared, processor, index = self.prepared, self.choice.processor, self.index

        def process(output: Output) -> list[OutputDelta]:
            """Detokenize one step's tokens. The link calls this as each output arrives."""
            if prepared.version is not attempt.version:
                raise Moved("another choice has moved the request to a different version")
            if not processor.tokens:  # This is the first output.
                prepared.pin_version()
            deltas = processor.push(output)
            for delta in deltas:
                delta.index = index
            num_tokens, is_finished = len(processor.tokens), bool(deltas[-1].finish_reason)
            monitor.on_output(output, deltas, num_tokens)
            if output.prompt or is_finished or num_tokens - self._num_charged >= CHARGE_TOKENS:
                self._charge(attempt, output, is_finished)
            return deltas

        self.admitted.set()
        self.record.prompt_tokens = len(attempt.request.prompt)
        monitor.on_routed(attempt.plan)
        message = start_to_wire(attempt.request, attempt.route, wants_ack)
        return attempt.worker.start(message, attempt.request.max_seq_len, process)

    async def verify(self) -> None:
        await self.choice.processor.verify()

    def _charge(self, attempt: RoutedAttempt, output: Output, is_finished: bool) -> None:
        num_tokens = len(self.choice.processor.tokens)
        num_new, self._num_charged = num_tokens - self._num_charged, num_tokens
        if output.prompt and not attempt.request.output:
            num_new += len(attempt.request.prompt) - output.prompt.cached_tokens
        self.place.charge(attempt.worker.card.id, num_new, is_finished)

    def _with_share(self, query: RoutingRequest, share: Share) -> RoutingRequest:
        return query.with_share(share, self.record.caller, is_retry=self.record.attempts > 0)

    def _candidates(self, version: Version) -> Iterator[tuple[Request, Workers]]:
        """Yield a request to send and the workers that may take it, best option first."""
        original, num_attempts = self.choice.request, self.record.attempts
        if not num_attempts and version.current.longest_context >= original.max_seq_len:
            yield original, _first_attempt_workers(version, original)
        elif len(version.serving_workers()) >= self.min_workers:
            request, longest = self._continuation(), version.current.longest_context
            # A prefill worker adds nothing if the paused worker has the KV, and a request that
            # may be crashing workers is kept away from the prefill pool.
            has_kv = bool(self.paused and self.paused.can_send_kv and request.output)
            decode_only = self.may_crash_workers or request.scores_prompt or has_kv
            if longest > request.num_known:
                # If only workers with a shorter context are left, the reply ends at their limit.
                max_tokens = min(request.max_tokens, longest - len(request.prompt))
                request = replace(request, max_tokens=max_tokens)
                yield request, _usable_workers(version, request, decode_only)
        # When a version's last workers drain together, a reply can leave one of them and find that
        # its destination is draining too. It then finishes on a draining worker.
        has_begun = num_attempts or self.prepared.is_version_pinned
        may_use_draining = has_begun and not self.may_crash_workers
        if may_use_draining and (workers := _draining_workers(version, original)):
            yield self._continuation(), workers

    def _continuation(self) -> Request:
        request, tokens = self.choice.request, list(self.choice.processor.tokens)
        return replace(
            request,
            # With the same id, a late token of an earlier attempt could be taken for this one's.
            id=f"{request.id}.{self.record.attempts + 1}",
            output=tokens,
            scores_prompt=request.scores_prompt and not tokens,
        )

    async def _route(self, version: Version, request: Request, workers: Workers) -> RoutedAttempt:
        """Get a plan from the router. Raises `Unavailable` if none of `workers` is left."""
        statuses = version.current.statuses
        # Admission control applies once to a request: to the first attempt of its first choice.
        may_be_refused = self.index == 0 and not (self._was_held or self.admitted.is_set())
        fork_points = self.record.fork_points = self.choice.fork_points
        query = await _routing_request(version, request, workers, may_be_refused, fork_points)
        query = self._with_share(query, self.place.share._replace(num_held=0))
        while True:
            judged = self.place.being_judged() if may_be_refused else nullcontext()
            with tracing.span("route") as span, judged:
                plan = await self.routing.plan(query, commit=True)
                tracing.annotate(span, attributes.of_plan(plan))
            chosen = plan.chosen.decode
            worker = version.workers.get(chosen)
            if worker and worker.status == statuses[chosen] and not worker.is_drained:
                route = replace(
                    plan.route(version.peer, query),
                    priority=request.priority,
                    caller=self.record.caller,
                    group=self.place.request_id,
                    is_retry=self.record.attempts > 0,
                )
                return self._with_paused_kv(RoutedAttempt(version, worker, request, plan, route))
            # The chosen worker left or changed its status while the plan was being made.
            others = {id_: role for id_, role in query.workers.items() if id_ != chosen}
            query = replace(query, workers=others)

    def _with_paused_kv(self, attempt: RoutedAttempt) -> RoutedAttempt:
        """Tell the new worker to fetch KV from the paused one, which the router cannot see."""
        if self.paused and attempt.can_fetch_kv_from(self.paused):
            holder = self.paused.worker.card.peer
            if holder != attempt.route.prefill:
                return replace(attempt, route=replace(attempt.route, prefix_holder=holder))
        return attempt


async def preview_plan(
    routing: Routing, version: Version, request: Request, place: QueuePlace, caller: Caller
) -> RoutingPlan:
    """The plan that a new request would get now. It adds no load and is never refused."""
    workers = _first_attempt_workers(version, request)
    query = await _routing_request(version, request, workers, may_be_refused=False)
    place.take()
    place.leave()
    return await routing.plan(query.with_share(place.share, caller, is_retry=False), commit=False)


async def _routing_request(
    version: Version,
    request: Request,
    workers: Workers,
    may_be_refused: bool,
    fork_points: Sequence[int] = (),
) -> RoutingRequest:
    tokens = request.known_tokens() if request.output else request.prompt
    block_hashes = {
        key: await hash_prompt(root_hash(key, request.cache_salt), tokens, key.block_size)
        for key in version.current.fingerprints
    }
    num_left = request.max_tokens - len(request.output)
    return RoutingRequest(
        request.id,
        len(tokens),
        num_left,
        block_hashes,
        workers,
        request.priority,
        may_be_refused,
        fork_points,
        min_tokens=max(0, request.min_length - len(request.output)),
    )


def _first_attempt_workers(version: Version, request: Request) -> Workers:
    require_capable(version, request)
    # Prompt logprobs need logits, which no KV cache holds.
    decode_only = request.scores_prompt
    # Only the decode worker needs room for the reply, and the router checks that the prompt fits.
    return version.current.roster(request.needs(), decode_only, request.max_seq_len)


def _usable_workers(version: Version, request: Request, decode_only: bool) -> Workers:
    roster = version.current.roster(request.needs(), decode_only)
    return {id_: role for id_, role in roster.items() if _can_take(version.workers[id_], request)}


def _draining_workers(version: Version, request: Request) -> Workers:
    """The draining decode workers that this frontend has not yet allowed to exit."""
    return {
        id_: "decode"
        for id_, worker in version.workers.items()
        if worker.status == Status("decode", "draining")
        and not worker.is_drained
        and _can_take(worker, request)
        and set(request.needs()) <= set(worker.card.capabilities)
    }


def _can_take(worker: WorkerLink, request: Request) -> bool:
    # When a host freezes, its workers time out one after another. Skipping those that have missed
    # heartbeats keeps a request from using up its attempts on them.
    return worker.card.model.max_model_len >= request.max_seq_len and worker.is_responsive
