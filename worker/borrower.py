"""Filling a landing with a peer's blocks, chunk by chunk."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import grpc

from baton.engine.builtin import BuiltinEngine
from baton.engine.handoff import ReceiveBuffer
from baton.engine.ranks.rank_group import RankGroup, Split
from baton.kvtransfer.plan import plan_copy
from baton.kvtransfer.transport import Transport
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
from baton.worker.chunks import read_timeout_s

log = logging.getLogger(__name__)

_AVOID_MS = 600_000  # After this long, a transport that failed with a lender is tried again.

_Call = grpc.aio.StreamStreamCall[pb.ReceiverMessage, pb.SenderMessage]


@dataclass(slots=True)
class Receipt:
    """How a borrow went. What arrived before a failure is good, and stays in the landing."""

    transport: str | None = None
    failure: str | None = None
    sender_queue_ms: float = 0.0
    sender_compute_ms: float = 0.0
    num_bytes: int = 0
    reads: list[tuple[float, float]] = field(default_factory=list)  # When each began and ended.

    @property
    def transfer_ms(self) -> float:
        return sum(ended_ms - began_ms for began_ms, ended_ms in self.reads)


@dataclass(frozen=True, slots=True)
class Borrower:
    engine: BuiltinEngine
    transports: Mapping[str, Transport]
    channels: ChannelPool
    queue_timeout_s: float
    _avoided: dict[WorkerId, tuple[str, float]] = field(default_factory=dict)  # Which, until when.

    async def borrow(self, lender: Peer, landing: ReceiveBuffer, route: Route | None) -> Receipt:
        """With a route, the lender makes what it lacks. Without, it lends what it has."""
        opening = pb.FetchRequest(
            request_id=landing.request_id,
            tokens=landing.tokens,
            cache_salt=landing.cache_salt,
            first_block=landing.num_filled,
            compute=wire.route_to_wire(route) if route else None,
            queue_timeout_s=self.queue_timeout_s,
            pairing=self.engine.card.pairing,
            transports=self._transports_for(lender),
            trace=tracing.carrier(),
        )
        receipt = Receipt()
        try:
            async with self.channels.to(lender) as channel:
                call = KvTransferStub(channel).Fetch(metadata=addressed_to(lender))
                try:
                    await _say(call, pb.ReceiverMessage(request=opening))
                    await self._take_chunks(call, lender, landing, receipt)
                finally:
                    call.cancel()  # This is what releases the lender's pins.
                    _trace_reads(receipt, lender)
        except (KvFetchError, Untrusted) as error:
            receipt.failure = str(error)
            tracing.mark_failed(tracing.current().span, error)
        return receipt

    def _transports_for(self, lender: Peer) -> list[str]:
        """Best first."""
        avoided, until_ms = self._avoided.get(lender.id, ("", 0.0))
        return sorted(self.transports, key=lambda name: name == avoided and now_ms() < until_ms)

    def _avoid(self, lender: Peer, transport: str, error: TransferError) -> None:
        for expired in [id_ for id_, (_, until_ms) in self._avoided.items() if until_ms < now_ms()]:
            del self._avoided[expired]
        if lender.id not in self._avoided:
            log.info("not using %s with %s for now: %s", transport, lender.id, error)
        self._avoided[lender.id] = transport, now_ms() + _AVOID_MS

    async def _take_chunks(
        self, call: _Call, lender: Peer, landing: ReceiveBuffer, receipt: Receipt
    ) -> None:
        offer = _expect(await _hear(call, receipt), "offer").offer
        receipt.transport = offer.transport
        while landing.empty_blocks and (message := await _hear(call, receipt)):
            chunk, began_ms = _expect(message, "chunk").chunk, now_ms()
            offer = await self._copy_or_fall_back(lender, offer, chunk, landing)
            receipt.transport = offer.transport
            # A lender that gave up on us may have reused the blocks while we read them.
            await _say(call, pb.ReceiverMessage(read_done=pb.Signal()))
            _expect(await _hear(call, receipt), "still_pinned")
            landing.accept(len(chunk.blocks), chunk.cached_tokens)
            num_tokens = len(chunk.blocks) * landing.block_size
            self.engine.timing_fit.observe_transfer(num_tokens, now_ms() - began_ms)
            receipt.reads.append((began_ms, now_ms()))
            receipt.num_bytes += len(chunk.blocks) * self.engine.ranks.layout.block_bytes

    async def _copy_or_fall_back(
        self, lender: Peer, offer: pb.Offer, chunk: pb.Chunk, landing: ReceiveBuffer
    ) -> pb.Offer:
        """Returns the offer that worked."""
        try:
            await self._copy(offer, chunk, landing)
        except TransferError as error:
            if not offer.HasField("fallback"):
                raise
            self._avoid(lender, offer.transport, error)
            if not landing.empty_blocks:  # The read has stalled, and may still write to them.
                raise
            return await self._copy_or_fall_back(lender, offer.fallback, chunk, landing)
        return offer

    async def _copy(self, offer: pb.Offer, chunk: pb.Chunk, landing: ReceiveBuffer) -> None:
        if offer.transport not in self.transports:
            raise KvFetchError(f"it offered {offer.transport}, which this worker lacks")
        crew, targets = self.engine.ranks, landing.empty_blocks[: len(chunk.blocks)]
        if not 0 < len(chunk.blocks) == len(targets):
            raise KvFetchError(f"it sent {len(chunk.blocks)} blocks, which were not asked for")
        layout, endpoints, reads = crew.layout, [offer.endpoint, *offer.other_endpoints], []
        plan = plan_copy(layout, chunk.blocks, targets, _split_of(offer, crew), crew.split)
        for (theirs, ours), ranges in plan.items():
            if ours == 0:
                reads.append(self.transports[offer.transport].read(endpoints[theirs], ranges))
            else:
                reads.append(crew.read(ours, offer.transport, endpoints[theirs], ranges))
        read = reads[0] if len(reads) == 1 else _all_of(reads)
        timeout_s = read_timeout_s(layout.block_bytes, len(targets))
        try:
            await landing.wait_for_read(read, targets, timeout_s)
        except TimeoutError:
            problem = f"the {offer.transport} read stalled for {timeout_s:.1f} s"
            raise TransferError(problem) from None


def _split_of(offer: pb.Offer, crew: RankGroup) -> Split:
    sizes = offer.split.tensor, offer.split.pipeline, offer.split.copies
    split = Split(*sizes) if offer.HasField("split") else Split()
    if split.num_ranks != 1 + len(offer.other_endpoints) or not crew.layout.can_split(split):
        raise KvFetchError(f"its ranks, as {split}, cannot hold this model's blocks")
    return split


def _all_of(reads: Sequence[Future[None]]) -> Future[None]:
    """It fails only once all have ended, since the others may still write."""
    whole: Future[None] = Future()
    whole.set_running_or_notify_cancel()

    def wait_from(index: int) -> None:
        pending = next((n for n in range(index, len(reads)) if not reads[n].done()), None)
        if pending is not None:
            reads[pending].add_done_callback(lambda _: wait_from(pending + 1))
        elif failed := [each for each in reads if each.cancelled() or each.exception()]:
            whole.set_exception(
                TransferError("it stopped" if failed[0].cancelled() else failed[0].exception())
            )
        else:
            whole.set_result(None)

    wait_from(0)
    return whole


def _trace_reads(receipt: Receipt, lender: Peer) -> None:
    """As one span, since a long prompt comes in hundreds of chunks."""
    if reads := receipt.reads:
        attributes: tracing.Attributes = {
            "baton.transfer.lender": lender.id,
            "baton.transfer.transport": receipt.transport,
            "baton.transfer.bytes": receipt.num_bytes,
            "baton.transfer.chunks": len(reads),
            "baton.transfer.reading_ms": receipt.transfer_ms,
        }
        tracing.add_span("transfer", reads[0][0], reads[-1][1], attributes)


async def _say(call: _Call, message: pb.ReceiverMessage) -> None:
    async with silence_timeout(KvFetchError):
        await write_if_open(call, message)


async def _hear(call: _Call, receipt: Receipt) -> pb.SenderMessage | None:
    """The next message other than a heartbeat, or None once the lender has no more."""
    while True:
        async with silence_timeout(KvFetchError):
            message = await call.read()
        if not isinstance(message, pb.SenderMessage):
            return None
        if message.queue_ms:
            receipt.sender_queue_ms, receipt.sender_compute_ms = (
                message.queue_ms,
                message.compute_ms,
            )
        if not message.HasField("heartbeat"):
            return message


def _expect(message: pb.SenderMessage | None, kind: str) -> pb.SenderMessage:
    if message is None or message.WhichOneof("kind") != kind:
        raise KvFetchError(f"it broke off where `{kind}` was due")
    return message
