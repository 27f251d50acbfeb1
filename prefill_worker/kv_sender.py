"""The sender's side of a KV transfer: announces a lease's blocks, chunk by chunk.

The sender copies nothing itself. It tells the receiver which blocks of its pool to read as soon as
they are computed, so the transfer overlaps the prefill. The receiver's side is
decode_worker/kv_receiver.py.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import KvLease
from baton.kvtransfer.transport import Transport, max_blocks_per_chunk, read_timeout_s
from baton.protos import worker_pb2 as pb
from baton.runtime.errors import KvFetchError
from baton.runtime.rpc import heartbeats
from baton.runtime.rpc.server import ClientDisconnected, RpcContext


@dataclass(frozen=True, slots=True)
class KvSender:
    engine: BuiltinEngine
    transports: Mapping[str, Transport]
    is_on_gpu: bool = False

    async def send_offer(self, context: RpcContext, preferred: Sequence[str]) -> None:
        """Offers the transports that both workers have, in the receiver's order of preference."""
        if not (names := [name for name in dict.fromkeys(preferred) if name in self.transports]):
            raise KvFetchError("the workers have no transport in common (--kv-transport)")
        await context.write(pb.SenderMessage(offer=self._offer(*names)))

    async def send_chunks(
        self, context: RpcContext, lease: KvLease, first_block: int, held_point: int
    ) -> None:
        """Raises `KvFetchError` if the receiver takes too long to read a chunk."""
        block_bytes = self.engine.ranks.layout.block_bytes
        index, most = first_block, max_blocks_per_chunk(block_bytes, self.is_on_gpu)
        while blocks := await self._wait_for(context, lease, partial(lease.blocks_from, index)):
            await self._send_chunk(context, lease, pb.Chunk(blocks=blocks[:most]))
            index += len(blocks[:most])
        if pages := await self._wait_for(context, lease, partial(lease.resume_pages, held_point)):
            await self._send_chunk(context, lease, pb.Chunk(blocks=pages, resume_point=lease.point))

    async def send_heartbeat(self, context: RpcContext, lease: KvLease | None = None) -> None:
        if self.engine.step_thread.is_stuck:
            raise KvFetchError("its engine is stuck") from None
        await _send_with_times(context, lease, pb.SenderMessage(heartbeat=pb.Signal()))

    async def _send_chunk(self, context: RpcContext, lease: KvLease, chunk: pb.Chunk) -> None:
        chunk.cached_tokens = lease.num_cached_tokens
        await _send_with_times(context, lease, pb.SenderMessage(chunk=chunk))
        timeout_s = read_timeout_s(self.engine.ranks.layout.block_bytes, len(chunk.blocks))
        await receive(context, "read_done", timeout_s + heartbeats.SILENCE_S)
        await context.write(pb.SenderMessage(still_pinned=pb.Signal()))

    def _offer(self, name: str, *fallbacks: str) -> pb.Offer:
        ranks = self.engine.ranks
        offer = pb.Offer(
            transport=name,
            endpoint=self.transports[name].endpoint,
            fallback=self._offer(*fallbacks) if fallbacks else None,
        )
        if others := ranks.endpoints(name):
            offer.MergeFrom(pb.Offer(other_endpoints=others, split=pb.Split(**asdict(ranks.split))))
        return offer

    async def _wait_for(
        self, context: RpcContext, lease: KvLease, pages: Callable[[], Awaitable[list[int]]]
    ) -> list[int]:
        """Sends heartbeats meanwhile."""
        while True:
            try:
                async with asyncio.timeout(heartbeats.HEARTBEAT_S):
                    return await pages()
            except TimeoutError:
                await self.send_heartbeat(context, lease)


async def receive(context: RpcContext, kind: str, timeout_s: float) -> pb.ReceiverMessage:
    """Returns the receiver's next message, which must be of this kind and come in time."""
    try:
        async with asyncio.timeout(timeout_s):
            message = await context.read()
    except TimeoutError:
        raise KvFetchError(f"the receiver was silent for {timeout_s:.1f} s") from None
    if not isinstance(message, pb.ReceiverMessage):
        raise ClientDisconnected
    if message.WhichOneof("kind") != kind:
        raise KvFetchError(f"the receiver sent {message.WhichOneof('kind')} in place of {kind}")
    return message


async def _send_with_times(
    context: RpcContext, lease: KvLease | None, message: pb.SenderMessage
) -> None:
    if lease:
        message.queue_ms, message.compute_ms = lease.queue_ms, lease.compute_ms
    await context.write(message)
