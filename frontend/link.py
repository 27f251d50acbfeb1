"""The one stream to a worker, which carries all of this frontend's requests there."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import DecoderStub
from baton.runtime import rpc, wire
from baton.runtime.cards import Peer
from baton.runtime.errors import EngineError, Unavailable
from baton.runtime.outbox import Outbox
from baton.runtime.requests import Output, Request, Route
from baton.runtime.tasks import race


class OutputStream:
    """One request's outputs. They queue up here, so a slow client holds up nobody else."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Output | Unavailable] = asyncio.Queue()

    def put(self, item: Output | Unavailable) -> None:
        self._queue.put_nowait(item)

    async def next(self) -> Output:
        item = await self._queue.get()
        if isinstance(item, Unavailable):
            raise item
        if item.error is not None:
            raise EngineError(f"the worker could not finish this request: {item.error}")
        return item


class WorkerLink:
    def __init__(self, channel: grpc.aio.Channel, worker: Peer) -> None:
        self._worker = worker
        self._call = DecoderStub(channel).Generate(metadata=rpc.to(worker))
        self._commands: Outbox[pb.Start | str] = Outbox()  # Starts, and ids to cancel.
        self._streams: dict[str, OutputStream] = {}
        self._closed = False

    async def greet(self) -> None:
        """Wait for the heartbeat that a worker sends first."""
        await self._hear()

    async def run(self) -> None:
        """Carry messages both ways. Raises `Unavailable` when the worker dies or freezes."""
        await race(self._receive(), self._send())

    def close(self) -> None:
        self._closed = True
        self._call.cancel()
        for stream in self._streams.values():
            stream.put(self._lost())

    @contextmanager
    def start(self, request: Request, route: Route) -> Iterator[OutputStream]:
        """Leaving the block before the last output cancels the request."""
        if self._closed:
            raise self._lost()
        stream = self._streams[request.id] = OutputStream()
        self._commands.put(wire.start_to_wire(request, route))
        try:
            yield stream
        finally:
            if self._streams.pop(request.id, None):
                self._commands.put(request.id)

    async def _send(self) -> None:
        while True:
            commands = await self._commands.take()
            message = pb.Commands(
                starts=[command for command in commands if not isinstance(command, str)],
                cancels=[command for command in commands if isinstance(command, str)],
            )
            with rpc.failing_as(Unavailable):
                await rpc.write(self._call, message)

    async def _hear(self) -> pb.Outputs:
        async with rpc.answered_in_time(Unavailable):
            message = await self._call.read()
        if not isinstance(message, pb.Outputs):
            raise Unavailable("it closed the stream")
        return message

    async def _receive(self) -> None:
        while True:
            for output in map(wire.output_from_wire, (await self._hear()).outputs):
                if stream := self._streams.get(output.request_id):
                    stream.put(output)
                    if output.finish_reason or output.error is not None:
                        del self._streams[output.request_id]

    def _lost(self) -> Unavailable:
        return Unavailable(f"the link to worker {self._worker.id} was lost; send the request again")
