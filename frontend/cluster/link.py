"""The one stream to a worker, which carries all of this frontend's requests there."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Generic, Protocol, TypeVar

import grpc

from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import DecoderStub, EncoderStub, WorkerStub
from baton.runtime.cards import Status, WorkerCard
from baton.runtime.embeddings import EncoderInput, inputs_to_wire
from baton.runtime.errors import EngineError, RequestError, Unavailable
from baton.runtime.requests import Output, Request, Route
from baton.runtime.rpc import heartbeats, wire
from baton.runtime.rpc.client import addressed_to, rpc_errors_as, write_if_open
from baton.runtime.rpc.heartbeats import silence_timeout
from baton.runtime.tasks import race
from baton.runtime.telemetry import tracing
from baton.runtime.timing import now_ms


class Interrupted(Unavailable):
    """The request can go on at another worker, from the tokens that have come so far."""


class WorkerLost(Interrupted):
    pass


class Moved(Interrupted):
    """Its worker is leaving in good order, and keeps its blocks until the stream is closed."""


class _Part(Protocol):
    @property
    def finish_reason(self) -> str | None: ...


Part = TypeVar("Part", bound=_Part)


class OutputStream(Generic[Part]):
    """One request's outputs. They queue up here, so a slow client holds up nobody else.

    Each is converted as it arrives. A whole step's are then done in one loop, which is much
    cheaper than doing each between two writes to sockets.
    """

    def __init__(self, most_tokens: float, convert: Callable[[Output], Part]) -> None:
        self.most_tokens = most_tokens
        self.is_acknowledged = False  # Whether the worker has said that it took the request.
        self.has_ended = False
        # Offered parts while the reader waits. Those that it takes cost no turn of a task.
        self.shortcut: Callable[[Part], bool] | None = None
        self._convert = convert
        # An `asyncio.Queue` would cost several times as much, for bounds and many readers.
        self._items: deque[Part | Exception] = deque()
        self._loop = asyncio.get_running_loop()
        self._filled = self._loop.create_future()

    def put(self, output: Output) -> None:
        """Follow it with `wake`."""
        if self.has_ended:  # The worker runs on past a stop string until it is cancelled.
            return
        if not (output.tokens or output.finish_reason or output.error is not None):
            self.is_acknowledged = True
            return
        try:
            if output.error is not None:
                kind = RequestError if output.is_refusal else EngineError
                raise kind(f"the worker could not finish this request: {output.error}")
            part = self._convert(output)
        except Exception as error:  # It is this request's alone, and must not end the link.
            self.fail(error)
        else:
            self.has_ended = part.finish_reason is not None
            self._items.append(part)

    def fail(self, error: Exception) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._items.append(error)
            self.wake()

    async def next(self) -> Part:
        if not self._items:
            self._filled = self._loop.create_future()
            await self._filled
        if isinstance(item := self._items.popleft(), Exception):
            raise item
        return item

    def wake(self) -> None:
        if self._filled.done():  # The reader is busy, and will come back for them.
            return
        items, shortcut = self._items, self.shortcut
        try:
            while shortcut and items and not isinstance(items[0], Exception) and shortcut(items[0]):
                items.popleft()
        except Exception as error:  # As in `put`.
            items[0] = error
        if items:
            self._filled.set_result(None)


class WorkerLink:
    def __init__(self, channel: grpc.aio.Channel, worker: WorkerCard) -> None:
        self.status = Status(worker.role)
        self.on_status: Callable[[], None] = lambda: None
        self._worker, self._channel = worker.peer, channel
        is_encoder = worker.role == "embed"
        method = EncoderStub(channel).Encode if is_encoder else DecoderStub(channel).Generate
        self._call = method(metadata=addressed_to(self._worker))
        self._commands = pb.Commands()  # Those that have yet to be sent.
        self._has_commands, self._has_status = asyncio.Event(), asyncio.Event()
        self._streams: dict[str, OutputStream[Any]] = {}
        self._closed, self._heard_ms = False, now_ms()

    @property
    def has_parted(self) -> bool:
        """Whether the worker is draining, and has nothing of this frontend's left."""
        return self.status.state == "draining" and not self._streams

    @property
    def num_requests(self) -> int:
        return len(self._streams)

    @property
    def is_quiet(self) -> bool:
        """Whether it has missed two heartbeats, and so may soon be taken for frozen."""
        return now_ms() - self._heard_ms > 2500 * heartbeats.HEARTBEAT_S

    async def greet(self) -> None:
        """Wait for the status that a worker sends first."""
        async with silence_timeout(Unavailable):
            self._deliver(await self._read())

    async def run(self) -> None:
        """Carry messages both ways. Raises `Unavailable` when the worker dies or freezes."""
        await race(self._receive(), self._send())

    def close(self) -> None:
        self._closed = True
        self._call.cancel()
        self._lose_streams("was lost")

    def start(
        self,
        request: Request,
        route: Route,
        convert: Callable[[Output], Part],
        wants_ack: bool = False,
    ) -> AbstractContextManager[OutputStream[Part]]:
        """Leaving the block before the last output cancels the request. No id may come twice."""
        start = wire.start_to_wire(request, route, wants_ack)
        return self._open(start, OutputStream(request.most_tokens, convert))

    def encode(
        self, request_id: str, inputs: Sequence[EncoderInput], wants_ack: bool
    ) -> AbstractContextManager[OutputStream[Output]]:
        """As `start`, for an embed worker. There is one output, and it is never handed over."""
        start = pb.Start(
            request=pb.Request(id=request_id),
            inputs=inputs_to_wire(inputs),
            trace=tracing.carrier(),
            wants_ack=wants_ack,
        )
        return self._open(start, OutputStream(float("inf"), lambda output: output))

    @contextmanager
    def _open(self, start: pb.Start, stream: OutputStream[Part]) -> Iterator[OutputStream[Part]]:
        request_id = start.request.id
        self._streams[request_id] = stream
        self._command().starts.append(start)
        if self._closed:
            self._lose_streams("was lost")
        try:
            yield stream
        finally:
            if self._streams.pop(request_id, None):
                self._command().cancels.append(request_id)
            self._part_if_done()

    def hand_over(self, max_model_len: int) -> None:
        """End with `Moved` each live stream that a worker with this limit could finish."""
        for request_id, stream in self._streams.items():
            if not stream.has_ended and stream.most_tokens <= max_model_len:
                stream.fail(Moved(f"worker {self._worker.id} handed the request over"))
                self._command().pauses.append(request_id)

    async def change(self, wish: pb.ChangeRequest) -> None:
        """Returns once the new status has come on the stream, which alone keeps their order."""
        self._has_status.clear()
        with rpc_errors_as(Unavailable):
            status = await WorkerStub(self._channel).Change(
                wish, metadata=addressed_to(self._worker), timeout=heartbeats.SILENCE_S
            )
        if wire.record(Status, status) != self.status:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_status.wait(), heartbeats.SILENCE_S)

    async def claim(self, holder: str, seconds: float) -> str:
        """Returns who has the worker's lease now."""
        claim, stub = pb.AutoscalerLease(holder=holder, seconds=seconds), WorkerStub(self._channel)
        with rpc_errors_as(Unavailable):
            lease = await stub.Claim(
                claim, metadata=addressed_to(self._worker), timeout=heartbeats.SILENCE_S
            )
        return lease.holder

    def _command(self) -> pb.Commands:
        self._has_commands.set()
        return self._commands

    async def _send(self) -> None:
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            message, self._commands = self._commands, pb.Commands()
            with rpc_errors_as(Unavailable):
                await write_if_open(self._call, message)

    async def _read(self) -> pb.Outputs:
        if not isinstance(message := await self._call.read(), pb.Outputs):
            raise Unavailable("it closed the stream")
        return message

    async def _receive(self) -> None:
        async with silence_timeout(Unavailable) as heard:
            while True:
                self._deliver(await self._read())
                heard()

    def _deliver(self, message: pb.Outputs) -> None:
        self._heard_ms = now_ms()
        filled = []
        for output in map(wire.output_from_wire, message.outputs):
            if stream := self._streams.get(output.request_id):
                stream.put(output)
                filled.append(stream)
                if output.finish_reason or output.error is not None:
                    del self._streams[output.request_id]
        for stream in filled:
            stream.wake()
        if message.HasField("status"):
            self.status = wire.record(Status, message.status)
            if self.status.state == "stuck":
                self._lose_streams("is stuck")
            self.on_status()
            self._has_status.set()
        self._part_if_done()

    def _lose_streams(self, why: str) -> None:
        for stream in self._streams.values():
            stream.fail(WorkerLost(f"worker {self._worker.id} {why}"))

    def _part_if_done(self) -> None:
        if self.has_parted:
            self._command().drain_complete = True
