"""The `Worker` gRPC service."""

from contextlib import aclosing
from dataclasses import dataclass

from baton.protos import worker_pb2 as pb
from baton.runtime import rpc, wire
from baton.runtime.cards import WorkerId
from baton.runtime.text_files import TextFiles
from baton.worker.reporting import Reporter


@dataclass(frozen=True, slots=True)
class WorkerService:
    worker_id: WorkerId
    text_files: TextFiles
    reporter: Reporter

    async def Describe(self, request: pb.DescribeRequest, context: rpc.Context) -> pb.TextFiles:
        await rpc.require_addressee(context, self.worker_id)
        return wire.text_files_to_wire(self.text_files)

    async def Watch(self, request: pb.WatchRequest, context: rpc.Context) -> None:
        await rpc.require_addressee(context, self.worker_id)
        async with aclosing(self.reporter.reports()) as reports:
            async for report in reports:
                await context.write(wire.report_to_wire(report))
