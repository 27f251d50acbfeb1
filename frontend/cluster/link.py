"""The gRPC stream to one worker, which carries all of this frontend's requests to it.

Commands (start, pause, cancel) go out in batches. Each message that comes back holds one step's
outputs for all of the requests, and the worker's status if that has changed.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from math import inf
from typing import Any

import grpc

from baton.frontend.cluster.output_stream import Item, Moved, OutputStream, WorkerLost
from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import DecoderStub, EncoderStub, WorkerStub
from baton.runtime.cards import Status, WorkerCard
from baton.runtime.embeddings import EncoderInput, inputs_to_wire
from baton.runtime.errors import Unavailable
from baton.runtime.requests import Output, Request, Route
from baton.runtime.rpc import heartbeats, wire
from baton.runtime.rpc.client import addressed_to, rpc_errors_as, write_if_open
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.tasks import race
from baton.runtime.telemetry import tracing
from baton.runtime.timing import now_ms


class WorkerLink:
    def __init__(self, channel: grpc.aio.Channel, worker: WorkerCard) -> None:
        self.status = Status(worker.role)
        self.on_status: Callable[[], None] = lambda: None
        self._worker, self._channel = worker.peer, channel
        is_encoder = worker.role == "embed"
        method = EncoderStub(channel).Encode if is_encoder else DecoderStub(channel).Generate
        self._call = method(metadata=addressed_to(self._worker))
        self._unsent = pb.Commands()
        self._has_unsent, self._got_status = asyncio.Event(), asyncio.Event()
        self._streams: dict[str, OutputStream[Any]] = {}
        self._is_closed, self._last_message_ms = False, now_ms()

    @property
    def is_drained(self) -> bool:
        """Whether the worker is draining and has none of this frontend's requests left."""
        return self.status.state == "draining" and not self._streams

    @property
    def num_requests(self) -> int:
        return len(self._streams)

    @property
    def is_responsive(self) -> bool:
        """False once the worker has missed two heartbeats, after which it may soon time out."""
        return now_ms() - self._last_message_ms <= 2500 * heartbeats.HEARTBEAT_S

    async def wait_for_first_status(self) -> None:
        async with silence_timeout(Unavailable):
            self._deliver(await self._read())

    async def run(self) -> None:
        """Send and receive messages. Raises `Unavailable` when the worker dies or freezes."""
        await race(self._receive_loop(), self._send_loop())

    def close(self) -> None:
        self._is_closed = True
        self._call.cancel()
        self._fail_streams("was lost")

    def generate(
        self,
        request: Request,
        route: Route,
        process: Callable[[Output], Item],
        wants_ack: bool = False,
    ) -> AbstractContextManager[OutputStream[Item]]:
        """Start a request on a decode worker. Its id must not have been used on this link before.

        Leaving the context before the last output cancels the request.
        """
        start = wire.start_to_wire(request, route, wants_ack)
        return self._open(start, OutputStream(request.most_tokens, process))

    def embed(
        self,
        request_id: str,
        inputs: Sequence[EncoderInput],
        process: Callable[[Output], Item],
        wants_ack: bool,
    ) -> AbstractContextManager[OutputStream[Item]]:
        """Like `generate`, for an embed worker. The request has one output and is never paused."""
        start = pb.Start(
            request=pb.Request(id=request_id),
            inputs=inputs_to_wire(inputs),
            trace=tracing.carrier(),
            wants_ack=wants_ack,
        )
        return self._open(start, OutputStream(inf, process))

    def pause_requests(self, max_model_len: int) -> None:
        """Pause each request that fits a context of this length, and end its stream in `Moved`."""
        for request_id, stream in self._streams.items():
            if not stream.has_ended and stream.max_total_tokens <= max_model_len:
                stream.fail(Moved(f"worker {self._worker.id} handed the request over"))
                self._next_commands().pauses.append(request_id)

    async def request_change(self, change: pb.ChangeRequest) -> None:
        """Ask the worker to drain or to change its role, and wait until `status` shows it."""
        self._got_status.clear()
        with rpc_errors_as(Unavailable):
            status = await WorkerStub(self._channel).Change(
                change, metadata=addressed_to(self._worker), timeout=heartbeats.SILENCE_S
            )
        # Only the stream delivers statuses in order, so this reply must not set `self.status`.
        if wire.record(Status, status) != self.status:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._got_status.wait(), heartbeats.SILENCE_S)

    async def claim_lease(self, holder: str, seconds: float) -> str:
        """Claim the worker for an autoscaler, and return the name of the current holder."""
        claim, stub = pb.AutoscalerLease(holder=holder, seconds=seconds), WorkerStub(self._channel)
        with rpc_errors_as(Unavailable):
            lease = await stub.Claim(
                claim, metadata=addressed_to(self._worker), timeout=heartbeats.SILENCE_S
            )
        return lease.holder

    @contextmanager
    def _open(self, start: pb.Start, stream: OutputStream[Item]) -> Iterator[OutputStream[Item]]:
        request_id = start.request.id
        self._streams[request_id] = stream
        self._next_commands().starts.append(start)
        if self._is_closed:
            self._fail_streams("was lost")
        try:
            yield stream
        finally:
            if self._streams.pop(request_id, None):
                self._next_commands().cancels.append(request_id)
            self._report_if_drained()

    def _next_commands(self) -> pb.Commands:
        """The next message to the worker, for the caller to add to. This schedules its sending."""
        self._has_unsent.set()
        return self._unsent

    async def _send_loop(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            message, self._unsent = self._unsent, pb.Commands()
            with rpc_errors_as(Unavailable):
                await write_if_open(self._call, message)

    async def _receive_loop(self) -> None:
        async with silence_timeout(Unavailable) as reset_timeout:
            while True:
                self._deliver(await self._read())
                reset_timeout()

    async def _read(self) -> pb.Outputs:
        if not isinstance(message := await self._call.read(), pb.Outputs):
            raise Unavailable("it closed the stream")
        return message

    def _deliver(self, message: pb.Outputs) -> None:
        self._last_message_ms = now_ms()
        for output in map(wire.output_from_wire, message.outputs):
            if stream := self._streams.get(output.request_id):
                stream.put(output)
                if output.finish_reason or output.error is not None:
                    del self._streams[output.request_id]
        if message.HasField("status"):
            self.status = wire.record(Status, message.status)
            if self.status.state == "stuck":
                self._fail_streams("is stuck")
            self.on_status()
            self._got_status.set()
        self._report_if_drained()

    def _fail_streams(self, reason: str) -> None:
        for stream in self._streams.values():
            stream.fail(WorkerLost(f"worker {self._worker.id} {reason}"))

    def _report_if_drained(self) -> None:
        """A draining worker exits once every frontend has sent `drain_complete`."""
        if self.is_drained:
            self._next_commands().drain_complete = True
