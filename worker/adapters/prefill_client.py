"""Asks a prefill worker's vLLM server to compute a prompt for this worker's server.

The KV moves between the two servers over NIXL. Baton only carries the `kv_transfer_params`.
"""

import asyncio
from dataclasses import dataclass, replace

from baton.protos.worker_pb2_grpc import PrefillerStub
from baton.runtime.errors import BatonError, KvFetchError
from baton.runtime.requests import PromptReport, Request, Route, Sampling
from baton.runtime.rpc import wire
from baton.runtime.rpc.client import ChannelPool, addressed_to
from baton.runtime.rpc.heartbeats import silence_timeout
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
