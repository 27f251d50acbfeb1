"""One request on an adopted engine, whose prompt another one may compute."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import PrefillerStub
from baton.runtime.errors import BatonError, KvFetchError
from baton.runtime.requests import Emit, PromptReport, Request, Route, Sampling
from baton.runtime.rpc import wire
from baton.runtime.rpc.client import ChannelPool, addressed_to
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.timing import now_ms
from baton.worker.adapters.engine import ExternalEngine


@dataclass(frozen=True, slots=True)
class ExternalGenerator:
    engine: ExternalEngine
    channels: ChannelPool
    prefill_timeout_s: float

    async def start(self, start: pb.Start, emit: Emit) -> None:
        request, route = wire.start_from_wire(start)
        prefill = partial(self._prefill, route) if route.prefill else None
        await self.engine.generate(request, emit, route, prefill)

    def pause(self, request_id: str) -> None:
        """It has no blocks to keep, so its frontend cancels it at once."""

    async def _prefill(self, route: Route, request: Request) -> tuple[str | None, PromptReport]:
        began_ms, timeout_s = now_ms(), self.prefill_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                handoff, cached_tokens = await self._ask(route, request)
        except TimeoutError:
            return None, PromptReport(fallback=f"it took {timeout_s:g} s (--prefill-queue-timeout)")
        except BatonError as error:
            return None, PromptReport(fallback=str(error))
        return handoff, PromptReport(
            cached_tokens=cached_tokens,
            transferred_tokens=len(request.prompt),
            transport="nixl",
            sender_compute_ms=now_ms() - began_ms,
        )

    async def _ask(self, route: Route, request: Request) -> tuple[str, int]:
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
