"""Serving frontends: one call for each, and one message per step."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Protocol

from baton.protos import worker_pb2 as pb
from baton.runtime.cards import Status, WorkerId
from baton.runtime.errors import BatonError, RequestError, one_line
from baton.runtime.requests import Emit, Output
from baton.runtime.rpc import heartbeats, wire
from baton.runtime.rpc.outbox import Outbox
from baton.runtime.rpc.server import RpcContext, ignore_disconnect, require_worker_id
from baton.runtime.tasks import race
from baton.runtime.telemetry.tracing import Tracer, mark_failed
from baton.worker.status import WorkerStatus

log = logging.getLogger(__name__)

# Two workers with full pools might otherwise each wait for the other to take its requests.
_LONGEST_PAUSE_S = 30.0


class Handler(Protocol):
    async def start(self, start: pb.Start, emit: Emit) -> None:
        """Emit outputs, up to one with a finish reason. Cancelling this cancels the request."""

    def pause(self, request_id: str) -> None:
        """The request is moving to another worker."""


@dataclass(frozen=True, slots=True)
class Sessions:
    worker_id: WorkerId
    standing: WorkerStatus
    tracer: Tracer
    _farewells: set[asyncio.Event] = field(default_factory=set)  # One for each frontend.

    async def serve(
        self,
        handler: Handler,
        span_name: str,
        commands: AsyncIterator[pb.Commands],
        context: RpcContext,
    ) -> None:
        await require_worker_id(context, self.worker_id)
        session = _Session(self, handler, span_name)
        self._farewells.add(session.farewell)
        try:
            with ignore_disconnect(), self.standing.heard_by(session.tell):
                # Were a first write cancelled, gRPC would repeat its headers and send no status.
                await context.send_initial_metadata(())
                await race(session.obey(commands), session.send(context))
        finally:
            self._farewells.remove(session.farewell)
            session.farewell.set()

    async def dismissed(self) -> None:
        """Wait until no frontend needs this draining worker."""
        for farewell in list(self._farewells):
            await farewell.wait()


class _Session:
    def __init__(self, service: Sessions, handler: Handler, span_name: str) -> None:
        self.farewell = asyncio.Event()
        self._service, self._handler, self._span_name = service, handler, span_name
        self._outbox: Outbox[Output] = Outbox()
        self._status: pb.Status | None = None  # Until it has been sent.
        self._requests: dict[str, asyncio.Task[None]] = {}

    def tell(self, status: Status) -> None:
        self._status = wire.status_to_wire(status)
        self._outbox.nudge()

    async def obey(self, commands: AsyncIterator[pb.Commands]) -> None:
        async with asyncio.TaskGroup() as group:
            async for message in commands:
                for start in message.starts:
                    if start.request.id not in self._requests:
                        self._requests[start.request.id] = group.create_task(self._serve(start))
                for request_id in message.pauses:
                    self._handler.pause(request_id)
                    group.create_task(self._expire(request_id))
                for request_id in message.cancels:
                    self._cancel(request_id)
                if message.drain_complete:
                    self.farewell.set()
            for task in self._requests.values():
                task.cancel()

    async def send(self, context: RpcContext) -> None:
        while True:
            outputs = await self._outbox.take(heartbeats.HEARTBEAT_S)
            status, self._status = self._status, None
            await context.write(
                pb.Outputs(outputs=map(wire.output_to_wire, outputs), status=status)
            )

    async def _serve(self, start: pb.Start) -> None:
        service, request = self._service, start.request
        if start.wants_ack:
            self._outbox.put(Output(request.id))
        with service.tracer.serving(self._span_name, request.id, start.trace) as span:
            span.set_attribute("baton.worker.id", service.worker_id)
            try:
                await self._handler.start(start, self._outbox.put)
            except Exception as error:  # Whatever it is, the frontend's other requests go on.
                if not isinstance(error, BatonError):
                    log.exception("the request failed")
                mark_failed(span, error)
                is_refusal = isinstance(error, RequestError)
                self._outbox.put(Output(request.id, error=one_line(error), is_refusal=is_refusal))
            finally:
                self._requests.pop(request.id, None)

    async def _expire(self, request_id: str) -> None:
        if task := self._requests.get(request_id):
            await asyncio.wait([task], timeout=_LONGEST_PAUSE_S)
            self._cancel(request_id)

    def _cancel(self, request_id: str) -> None:
        if task := self._requests.pop(request_id, None):
            task.cancel()
