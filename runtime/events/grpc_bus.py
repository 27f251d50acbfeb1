"""The default event bus: each router streams reports directly from each worker over gRPC."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from baton.protos import worker_pb2 as pb
from baton.protos.worker_pb2_grpc import WorkerStub
from baton.runtime.cards import Peer
from baton.runtime.errors import Unavailable
from baton.runtime.events.reports import Report
from baton.runtime.rpc import wire
from baton.runtime.rpc.client import addressed_to, open_channel, rpc_errors_as
from baton.runtime.rpc.trust import LOOPBACK_ONLY, Trust


@dataclass(frozen=True, slots=True)
class GrpcEventBus:
    trust: Trust = LOOPBACK_ONLY
    is_up = True

    async def reports(self, worker: Peer) -> AsyncGenerator[Report]:
        with rpc_errors_as(Unavailable):
            async with open_channel(worker.address, self.trust) as channel:
                while True:
                    call = WorkerStub(channel).Watch(
                        pb.WatchRequest(), metadata=addressed_to(worker)
                    )
                    number = 0
                    async for message in call:
                        if not message.is_snapshot and message.number != number + 1:
                            call.cancel()  # A report was lost. A new call starts with a snapshot.
                            break
                        number = message.number
                        yield wire.report_from_wire(message)
                    else:
                        raise Unavailable("it has stopped reporting")
