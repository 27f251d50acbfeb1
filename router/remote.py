"""The gRPC service of a standalone router, and the client that frontends call it with."""

import asyncio
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, cast, get_args

import grpc

from baton.protos import router_pb2 as pb
from baton.protos.router_pb2_grpc import RouterStub
from baton.router.plan import (
    ALONE,
    MAX_ROSTERS,
    Candidate,
    Roster,
    RoutingPlan,
    RoutingRequest,
    Share,
)
from baton.router.routing import Routing
from baton.runtime.blocks import HASH_BYTES, split_hashes
from baton.runtime.cards import Fingerprint, KvRole, Role
from baton.runtime.errors import Overloaded, RequestError, Unavailable
from baton.runtime.rpc import heartbeats, wire
from baton.runtime.rpc.client import rpc_errors_as
from baton.runtime.rpc.server import RpcContext
from baton.runtime.settings.router import RouterSettings
from baton.runtime.telemetry import tracing

log = logging.getLogger(__name__)

_PLAN_TIMEOUT_S = 1.0
_PROBE_INTERVAL_S = 0.5
_MAX_UINT32 = 2**32 - 1


@dataclass(frozen=True, slots=True)
class RouterService:
    routing: Routing
    tracer: tracing.Tracer
    _rosters: dict[bytes, Roster] = field(default_factory=dict)  # By digest.

    async def Choose(self, request: pb.Prompt, context: RpcContext) -> pb.Plan:
        if not _is_valid(request):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the routing request is invalid")
        if request.workers:
            if len(self._rosters) == MAX_ROSTERS:
                self._rosters.clear()
            roster = Roster(cast(Mapping[str, Role], request.workers))
            self._rosters[request.roster] = roster
        elif request.roster and request.roster in self._rosters:
            roster = self._rosters[request.roster]
        else:
            return pb.Plan()
        plan = await self._plan(request, roster)
        plan.knows_roster = True
        return plan

    async def _plan(self, request: pb.Prompt, roster: Roster) -> pb.Plan:
        block_hashes = {
            wire.record(Fingerprint, each.fingerprint): split_hashes(each.hashes)
            for each in request.block_hashes
        }
        prompt = RoutingRequest(
            request.request_id,
            request.num_tokens,
            request.max_tokens,
            block_hashes,
            roster,
            request.priority,
            request.may_be_refused,
            tuple(request.fork_points),
            Share._make(getattr(request.share, name) for name in Share._fields)
            if request.share.fraction > 0
            else ALONE,
            request.min_tokens,
        )
        tracer = self.tracer if request.commit else tracing.Tracer()  # A dry run gets no span.
        try:
            with tracer.serving("plan", request.request_id, request.trace):
                plan = await self.routing.plan(prompt, request.commit)
        except Unavailable:
            return pb.Plan()
        except Overloaded as error:
            retry_after_s = min(error.retry_after_s, _MAX_UINT32)
            return pb.Plan(refusal=pb.Refusal(reason=str(error), retry_after_s=retry_after_s))
        chosen, *candidates = (pb.Candidate(**c._asdict()) for c in (plan.chosen, *plan.candidates))
        return pb.Plan(
            chosen=chosen,
            yield_ms=plan.yield_ms,
            candidates=candidates,
            reply_tokens=plan.reply_tokens,
        )

    async def ChangePolicy(self, request: pb.Policy, context: RpcContext) -> pb.Policy:
        try:
            policy = await self.routing.change_policy(_read_changes(request.json))
        except RequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.Policy(json=policy.model_dump_json())


def _is_valid(prompt: pb.Prompt) -> bool:
    chains = prompt.block_hashes
    return (
        prompt.num_tokens > 0
        and set(prompt.workers.values()) <= set(get_args(KvRole))
        and all(n.fingerprint.block_size and not len(n.hashes) % HASH_BYTES for n in chains)
    )


def _read_changes(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(changes := json.loads(text), dict):
            return changes
    raise RequestError("a change of policy must be a JSON object")


class RemoteRouting:
    """Calls a standalone router, and uses `fallback` while that router does not answer."""

    def __init__(self, channel: grpc.aio.Channel, address: str, fallback: Routing) -> None:
        self._stub, self._address, self._fallback = RouterStub(channel), address, fallback
        self.is_up = True
        self._known_rosters: set[bytes] = set()  # The digests of those that the router has kept.

    async def plan(self, prompt: RoutingRequest, commit: bool) -> RoutingPlan:
        if self.is_up:
            try:
                if plan := await self._plan_remotely(prompt, commit):
                    return plan
            except Unavailable as error:
                self._mark_down(error)
        return await self._fallback.plan(prompt, commit)

    async def watch(self) -> NoReturn:
        """Probe the router, so that no request has to time out to learn whether it is up."""
        while True:
            try:
                with rpc_errors_as(Unavailable):
                    await self._stub.ChangePolicy(pb.Policy(json="{}"), timeout=_PLAN_TIMEOUT_S)
            except Unavailable as error:
                self._mark_down(error)
            else:
                if not self.is_up:
                    log.info("the router at %s is reachable again", self._address)
                self.is_up = True
            await asyncio.sleep(_PROBE_INTERVAL_S)

    async def change_policy(self, changes: Mapping[str, Any]) -> RouterSettings:
        request = pb.Policy(json=json.dumps(changes))
        try:
            reply = await self._stub.ChangePolicy(request, timeout=heartbeats.SILENCE_S)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise RequestError(error.details() or "") from error
            raise Unavailable(f"the router at {self._address} does not answer") from error
        return RouterSettings.model_validate_json(reply.json, extra="ignore")

    async def _plan_remotely(self, prompt: RoutingRequest, commit: bool) -> RoutingPlan | None:
        """Return None if the router does not yet know the workers that could serve the request."""
        request = pb.Prompt(
            request_id=prompt.request_id,
            num_tokens=prompt.num_tokens,
            max_tokens=prompt.max_tokens,
            block_hashes=[
                pb.BlockHashes(fingerprint=pb.Fingerprint(**asdict(key)), hashes=b"".join(hashes))
                for key, hashes in prompt.block_hashes.items()
            ],
            priority=prompt.priority,
            may_be_refused=prompt.may_be_refused,
            fork_points=prompt.fork_points,
            share=pb.Share(**prompt.share._asdict()),
            min_tokens=prompt.min_tokens,
            commit=commit,
            trace=tracing.carrier(),
        )
        with rpc_errors_as(Unavailable):
            plan = await self._choose(request, prompt.roster)
        if plan.HasField("refusal"):
            raise Overloaded(plan.refusal.reason, plan.refusal.retry_after_s)
        if not plan.HasField("chosen"):
            return None
        chosen, *candidates = (
            Candidate._make(wire.field(message, name) for name in Candidate._fields)
            for message in (plan.chosen, *plan.candidates)
        )
        return RoutingPlan(chosen, plan.yield_ms, candidates, plan.reply_tokens)

    async def _choose(self, request: pb.Prompt, roster: Roster) -> pb.Plan:
        """Send the list of workers only if the router lacks it, as it does after a restart."""
        request.roster = digest = roster.digest
        plan: pb.Plan
        if digest in self._known_rosters:
            plan = await self._stub.Choose(request, timeout=_PLAN_TIMEOUT_S)
            if plan.knows_roster:
                return plan
            self._known_rosters.discard(digest)
        request.workers.update(roster)
        plan = await self._stub.Choose(request, timeout=_PLAN_TIMEOUT_S)
        if plan.knows_roster:
            if len(self._known_rosters) == MAX_ROSTERS:
                self._known_rosters.clear()
            self._known_rosters.add(digest)
        return plan

    def _mark_down(self, error: Unavailable) -> None:
        if self.is_up:
            log.warning("routing locally: the router at %s failed: %s", self._address, error)
        self.is_up = False
