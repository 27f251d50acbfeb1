"""Both ends of the `Prefiller` gRPC service, by which one vLLM server prefills for another.

The KV moves between the two servers over NIXL. Baton only carries the `kv_transfer_params`.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace

import grpc

from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import PrefillerStub
from baton.runtime.cards import WorkerId
from baton.runtime.errors import BatonError, KvFetchError
from baton.runtime.requests import PromptReport, Request, Route, Sampling
from baton.runtime.rpc import heartbeats, wire
from baton.runtime.rpc.client import ChannelPool, addressed_to
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.rpc.server import RpcContext, ignore_disconnect, require_worker_id
from baton.runtime.telemetry.tracing import Tracer
from baton.runtime.timing import now_ms


@dataclass(frozen=True, slots=True)
class PrefillClient:
    channels: ChannelPool
    timeout_s: float

    async def prefill(self, request: Request, route: Route) -> tuple[str | None, PromptReport]:
        """Returns the `kv_transfer_params`, or None and a report whose `fallback` says why."""
        began_ms, timeout_s = now_ms(), self.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                kv_params, cached_tokens = await self._call(request, route)
        except TimeoutError:
            return None, PromptReport(fallback=f"it took {timeout_s:g} s (--prefill-queue-timeout)")
        except BatonError as error:
            return None, PromptReport(fallback=str(error))
        return kv_params, PromptReport(
            cached_tokens=cached_tokens,
            transferred_tokens=len(request.prompt),
            transport="nixl",
            sender_compute_ms=now_ms() - began_ms,
        )

    async def _call(self, request: Request, route: Route) -> tuple[str, int]:
        assert route.prefill
        bare = Request(request.id, request.prompt, Sampling(), 1, cache_salt=request.cache_salt)
        start = wire.start_to_wire(bare, replace(route, prefill=None))
        async with self.channels.to(route.prefill) as channel:
            call = PrefillerStub(channel).Prefill(start, metadata=addressed_to(route.prefill))
            try:
                async with silence_timeout(KvFetchError) as heard:
                    async for message in call:
                        if message.HasField("params"):
                            return message.params, message.cached_tokens
                        heard()
            finally:
                call.cancel()
        raise KvFetchError("it ended the call")


@dataclass(frozen=True, slots=True)
class PrefillerService:
    """Runs on the prefill worker, where `compute` is `ExternalEngine.prefill`."""

    worker_id: WorkerId
    compute: Callable[[Request, Route], Coroutine[None, None, tuple[str, int]]]
    tracer: Tracer

    async def Prefill(self, start: pb.Start, context: RpcContext) -> None:
        await require_worker_id(context, self.worker_id)
        serving = self.tracer.serving("lend", start.request.id, start.trace)
        with serving as span, ignore_disconnect():
            span.set_attribute("baton.worker.id", self.worker_id)
            computing = asyncio.create_task(self.compute(*wire.start_from_wire(start)))
            try:
                while not (await asyncio.wait([computing], timeout=heartbeats.HEARTBEAT_S))[0]:
                    await context.write(pb.Prefilled())
                params, cached_tokens = computing.result()
            except BatonError as error:
                await context.abort(grpc.StatusCode.ABORTED, str(error))
            finally:
                computing.cancel()
            await context.write(pb.Prefilled(params=params, cached_tokens=cached_tokens))
