"""The receiver's side of a KV transfer: fetches blocks from another worker, chunk by chunk.

The `KvTransfer.Fetch` call carries only control messages. The KV itself is read from the sender's
pool over a `Transport`. The sender's side is prefill_worker/kv_sender.py.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import grpc

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import ReceiveBuffer
from baton.engine.ranks.rank_group import Split
from baton.kvtransfer.plan import CopyPlan, plan_copy, plan_resume_point
from baton.kvtransfer.transport import Transport, read_timeout_s
from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import KvTransferStub
from baton.runtime.cards import Peer, WorkerId
from baton.runtime.errors import KvFetchError, TransferError
from baton.runtime.requests import Route
from baton.runtime.rpc import wire
from baton.runtime.rpc.client import ChannelPool, addressed_to, write_if_open
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.rpc.trust import Untrusted
from baton.runtime.telemetry import tracing
from baton.runtime.timing import now_ms

log = logging.getLogger(__name__)

_AVOID_MS = 600_000  # How long a transport that failed with a sender is avoided with that sender.

_Call = grpc.aio.StreamStreamCall[pb.ReceiverMessage, pb.SenderMessage]


@dataclass(slots=True)
class FetchResult:
    """The outcome of a fetch. Blocks that arrived before a failure are valid, and are kept."""

    transport: str | None = None
    failure: str | None = None
    sender_queue_ms: float = 0.0
    sender_compute_ms: float = 0.0
    num_bytes: int = 0
    transfer_ms: float = 0.0
    reads: list[tuple[float, float]] = field(default_factory=list)  # Start and end, in ms.


@dataclass(frozen=True, slots=True)
class KvReceiver:
    engine: BuiltinEngine
    transports: Mapping[str, Transport]
    channels: ChannelPool
    queue_timeout_s: float
    is_on_gpu: bool = False
    # For each sender, the transport that failed with it, and when to try that one again.
    _avoided: dict[WorkerId, tuple[str, float]] = field(default_factory=dict)

    async def fetch(self, sender: Peer, buffer: ReceiveBuffer, route: Route | None) -> FetchResult:
        """Fills as much of `buffer` as the sender supplies. A failure is returned, not raised.

        With a `route`, the sender computes the blocks that it lacks. Without one, it sends only
        those that it has cached.
        """
        request = pb.FetchRequest(
            request_id=buffer.request_id,
            tokens=buffer.tokens,
            cache_salt=buffer.cache_salt,
            first_block=buffer.num_filled,
            held_point=buffer.point,
            expected_tokens=buffer.num_expected,
            compute=wire.route_to_wire(route) if route else None,
            queue_timeout_s=self.queue_timeout_s,
            pairing=self.engine.card.pairing,
            transports=self._transports_for(sender),
            trace=tracing.carrier(),
        )
        result = FetchResult()
        try:
            async with self.channels.to(sender) as channel:
                call = KvTransferStub(channel).Fetch(metadata=addressed_to(sender))
                try:
                    await _send(call, pb.ReceiverMessage(request=request))
                    await self._receive_chunks(call, sender, buffer, result)
                finally:
                    call.cancel()  # Ending the call releases the sender's lease.
                    _trace_reads(result, sender)
        except (KvFetchError, Untrusted) as error:
            result.failure = str(error)
            tracing.mark_failed(tracing.current().span, error)
        return result

    def _transports_for(self, sender: Peer) -> list[str]:
        """In order of preference. One that recently failed with this sender comes last."""
        avoided, until_ms = self._avoided.get(sender.id, ("", 0.0))
        return sorted(self.transports, key=lambda name: name == avoided and now_ms() < until_ms)

    def _avoid(self, sender: Peer, transport: str, error: TransferError) -> None:
        for expired in [id_ for id_, (_, until_ms) in self._avoided.items() if until_ms < now_ms()]:
            del self._avoided[expired]
        if sender.id not in self._avoided:
            # A GPU's blocks then go through host memory, which is many times slower.
            level = logging.WARNING if self.is_on_gpu else logging.INFO
            log.log(level, "not using %s with %s for now: %s", transport, sender.id, error)
        self._avoided[sender.id] = transport, now_ms() + _AVOID_MS

    async def _receive_chunks(
        self, call: _Call, sender: Peer, buffer: ReceiveBuffer, result: FetchResult
    ) -> None:
        offer = _expect(await _receive(call, result), "offer").offer
        result.transport = offer.transport
        while buffer.is_open and (message := await _receive(call, result)):
            chunk, began_ms = _expect(message, "chunk").chunk, now_ms()
            offer = await self._copy_or_fall_back(sender, offer, chunk, buffer)
            result.transport = offer.transport
            # If the sender timed out, it may have reused the blocks during the read. So the chunk
            # is accepted only once the sender confirms that they were still pinned.
            await _send(call, pb.ReceiverMessage(read_done=pb.Signal()))
            _expect(await _receive(call, result), "still_pinned")
            if chunk.resume_point:
                buffer.accept_resume_point(chunk.resume_point, chunk.cached_tokens)
            else:
                buffer.accept(len(chunk.blocks), chunk.cached_tokens)
            num_tokens = len(chunk.blocks) * buffer.block_size
            result.reads.append((began_ms, ended_ms := now_ms()))
            self.engine.timing_fit.observe_transfer(num_tokens, ended_ms - began_ms)
            result.transfer_ms += ended_ms - began_ms
            result.num_bytes += len(chunk.blocks) * self.engine.ranks.layout.block_bytes

    async def _copy_or_fall_back(
        self, sender: Peer, offer: pb.Offer, chunk: pb.Chunk, buffer: ReceiveBuffer
    ) -> pb.Offer:
        """Copies one chunk, over a fallback transport if need be. Returns the offer used."""
        try:
            await self._copy(offer, chunk, buffer)
        except TransferError as error:
            if not offer.HasField("fallback"):
                raise
            self._avoid(sender, offer.transport, error)
            if not buffer.is_open:  # The stalled read may still write to its blocks.
                raise
            return await self._copy_or_fall_back(sender, offer.fallback, chunk, buffer)
        return offer

    async def _copy(self, offer: pb.Offer, chunk: pb.Chunk, buffer: ReceiveBuffer) -> None:
        """Each of this worker's ranks reads its share of the chunk from the ranks that hold it."""
        if offer.transport not in self.transports:
            raise KvFetchError(f"it offered {offer.transport}, which this worker lacks")
        ranks, endpoints, reads = self.engine.ranks, [offer.endpoint, *offer.other_endpoints], []
        layout, split = ranks.layout, Split()
        if offer.HasField("split"):
            split = wire.record(Split, offer.split)
        if split.num_ranks != len(endpoints) or not layout.can_split(split):
            raise KvFetchError(f"its parallel layout, {split}, does not fit this model's KV blocks")
        plan, targets = self._plan(chunk, split, buffer)
        for (sender_rank, own_rank), ranges in plan.items():
            if own_rank == 0:
                reads.append(self.transports[offer.transport].read(endpoints[sender_rank], ranges))
            else:
                reads.append(ranks.read(own_rank, offer.transport, endpoints[sender_rank], ranges))
        # Even if one read fails, the others may still write to the blocks, so wait for them all.
        all_done = asyncio.gather(*map(asyncio.wrap_future, reads), return_exceptions=True)
        timeout_s = read_timeout_s(layout.block_bytes, len(chunk.blocks))
        try:
            outcomes = await buffer.wait_for_read(all_done, targets, timeout_s)
        except TimeoutError:
            problem = f"the {offer.transport} read stalled for {timeout_s:.1f} s"
            raise TransferError(problem) from None
        if error := next(filter(None, outcomes), None):
            raise TransferError(str(error) or "the read was cancelled") from error

    def _plan(
        self, chunk: pb.Chunk, theirs: Split, buffer: ReceiveBuffer
    ) -> tuple[CopyPlan, list[int]]:
        """Also returns the pool's entries that the plan writes to."""
        layout, ours = self.engine.ranks.layout, self.engine.ranks.split
        if not chunk.resume_point:
            targets = buffer.empty_blocks[: len(chunk.blocks)]
            if not 0 < len(chunk.blocks) == len(targets):
                raise KvFetchError(f"it sent {len(chunk.blocks)} blocks, which were not requested")
            return plan_copy(layout, chunk.blocks, targets, theirs, ours), targets
        entries = list(buffer.resume_targets(chunk.resume_point).values())
        if not entries or chunk.resume_point > buffer.num_filled:
            raise KvFetchError(f"there is no place for its state at block {chunk.resume_point}")
        try:
            plan = plan_resume_point(layout, chunk.blocks, entries, theirs, ours)
        except ValueError as error:
            raise KvFetchError(f"it sent {error}") from None
        return plan, [pages[0] for pages in entries]


def _trace_reads(result: FetchResult, sender: Peer) -> None:
    """Records all reads as one span, since a long prompt comes in hundreds of chunks."""
    if reads := result.reads:
        attributes: tracing.Attributes = {
            "baton.transfer.lender": sender.id,
            "baton.transfer.transport": result.transport,
            "baton.transfer.bytes": result.num_bytes,
            "baton.transfer.chunks": len(reads),
            "baton.transfer.reading_ms": result.transfer_ms,
        }
        tracing.add_span("transfer", reads[0][0], reads[-1][1], attributes)


async def _send(call: _Call, message: pb.ReceiverMessage) -> None:
    async with silence_timeout(KvFetchError):
        await write_if_open(call, message)


async def _receive(call: _Call, result: FetchResult) -> pb.SenderMessage | None:
    """Returns the next message that is not a heartbeat, or None if the sender ended the call."""
    while True:
        async with silence_timeout(KvFetchError):
            message = await call.read()
        if not isinstance(message, pb.SenderMessage):
            return None
        if message.queue_ms:
            result.sender_queue_ms = message.queue_ms
            result.sender_compute_ms = message.compute_ms
        if not message.HasField("heartbeat"):
            return message


def _expect(message: pb.SenderMessage | None, kind: str) -> pb.SenderMessage:
    if message is None or message.WhichOneof("kind") != kind:
        raise KvFetchError(f"it did not send the expected `{kind}` message")
    return message
