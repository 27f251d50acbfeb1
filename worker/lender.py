"""The `Lender` gRPC service. A loan's blocks are pinned for exactly as long as its call lasts."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, dataclass

import grpc

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import KvLease
from baton.kvtransfer.transport import Transport
from baton.protos import worker_pb2 as pb
from baton.runtime.cards import WorkerId, pairing_differences
from baton.runtime.errors import BatonError, KvFetchError
from baton.runtime.rpc import heartbeats
from baton.runtime.rpc.server import (
    ClientDisconnected,
    RpcContext,
    ignore_disconnect,
    require_worker_id,
)
from baton.runtime.telemetry import tracing
from baton.worker.chunks import most_blocks_per_chunk, read_timeout_s

log = logging.getLogger(__name__)

# Gives a loan whose missing blocks are being computed.
Compute = Callable[[pb.FetchRequest], AbstractAsyncContextManager[KvLease]]


@dataclass(frozen=True, slots=True)
class LenderService:
    worker_id: WorkerId
    engine: BuiltinEngine
    transports: Mapping[str, Transport]
    compute: Compute
    tracer: tracing.Tracer

    async def Fetch(self, _: object, context: RpcContext) -> None:
        await require_worker_id(context, self.worker_id)
        with ignore_disconnect():
            try:
                await self._serve(
                    (await _hear(context, "request", heartbeats.SILENCE_S)).request, context
                )
            except BatonError as error:
                await context.abort(grpc.StatusCode.ABORTED, str(error))

    async def _serve(self, opening: pb.FetchRequest, context: RpcContext) -> None:
        serving = self.tracer.serving("lend", opening.request_id, opening.trace)
        with serving as span, ignore_disconnect():  # That is how a loan ends, and no failure.
            span.set_attribute("baton.worker.id", self.worker_id)
            try:
                await self._lend(opening, context)
            except BatonError as error:
                log.warning("a loan ended early: %s", error)
                raise

    async def _lend(self, opening: pb.FetchRequest, context: RpcContext) -> None:
        await context.write(pb.SenderMessage(offer=self._offer(*self._agree(opening))))
        block_bytes, index = self.engine.ranks.layout.block_bytes, opening.first_block
        async with self._loan(opening) as loan:
            while blocks := await self._next_blocks(context, loan, index):
                del blocks[most_blocks_per_chunk(block_bytes) :]
                chunk = pb.Chunk(blocks=blocks, cached_tokens=loan.num_cached_tokens)
                await _tell(context, loan, pb.SenderMessage(chunk=chunk))
                patience_s = read_timeout_s(block_bytes, len(blocks)) + heartbeats.SILENCE_S
                await _hear(context, "read_done", patience_s)
                await context.write(pb.SenderMessage(still_pinned=pb.Signal()))
                index += len(blocks)

    def _offer(self, transport: Transport, *fallbacks: Transport) -> pb.Offer:
        crew = self.engine.ranks
        offer = pb.Offer(
            transport=transport.name,
            endpoint=transport.endpoint,
            fallback=self._offer(*fallbacks) if fallbacks else None,
        )
        if others := crew.endpoints(transport.name):
            offer.MergeFrom(pb.Offer(other_endpoints=others, split=pb.Split(**asdict(crew.split))))
        return offer

    def _agree(self, opening: pb.FetchRequest) -> list[Transport]:
        """Gives the transports that both have, in the borrower's order."""
        if differences := pairing_differences(opening.pairing, self.engine.card.pairing):
            raise KvFetchError(f"the workers cannot be paired: {'; '.join(differences)}")
        if not opening.queue_timeout_s >= 0:  # A timer of NaN would disorder the loop's others.
            raise KvFetchError(f"a queue timeout of {opening.queue_timeout_s} s makes no sense")
        if names := [name for name in dict.fromkeys(opening.transports) if name in self.transports]:
            return [self.transports[name] for name in names]
        raise KvFetchError("the workers have no transport in common (--kv-transport)")

    def _loan(self, opening: pb.FetchRequest) -> AbstractAsyncContextManager[KvLease]:
        if opening.HasField("compute"):
            return self.compute(opening)
        return self.engine.lease_cached(list(opening.tokens), opening.cache_salt)

    async def _next_blocks(self, context: RpcContext, loan: KvLease, index: int) -> list[int]:
        while True:
            try:
                async with asyncio.timeout(heartbeats.HEARTBEAT_S):
                    return await loan.blocks_from(index)
            except TimeoutError:
                if self.engine.step_thread.is_stuck:
                    raise KvFetchError("its engine is stuck") from None
                await _tell(context, loan, pb.SenderMessage(heartbeat=pb.Signal()))


async def _tell(context: RpcContext, loan: KvLease, message: pb.SenderMessage) -> None:
    message.queue_ms, message.compute_ms = loan.queue_ms, loan.compute_ms
    await context.write(message)


async def _hear(context: RpcContext, kind: str, timeout_s: float) -> pb.ReceiverMessage:
    try:
        async with asyncio.timeout(timeout_s):
            message = await context.read()
    except TimeoutError:
        raise KvFetchError(f"the borrower was silent for {timeout_s:.1f} s") from None
    if not isinstance(message, pb.ReceiverMessage):
        raise ClientDisconnected
    if message.WhichOneof("kind") != kind:
        raise KvFetchError(f"the borrower sent {message.WhichOneof('kind')} in place of {kind}")
    return message
