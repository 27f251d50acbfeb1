"""The `Worker` gRPC service, which every worker runs: text files, reports, drains and roles."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import cast, get_args

import grpc

from baton.protos import worker_pb2 as pb
from baton.runtime.cards import KvRole, WorkerId
from baton.runtime.drain import Drain
from baton.runtime.model_files.text_files import TextFiles
from baton.runtime.rpc import wire
from baton.runtime.rpc.server import RpcContext, require_worker_id
from baton.runtime.timing import now_ms
from baton.worker.reporting import Reporter
from baton.worker.status import WorkerStatus


@dataclass(slots=True)
class WorkerService:
    worker_id: WorkerId
    text_files: TextFiles
    reporter: Reporter
    status: WorkerStatus
    drain: Drain
    has_fixed_role: bool = False
    _lease_holder: str = ""
    _lease_expires_ms: float = 0.0

    async def Describe(self, request: pb.DescribeRequest, context: RpcContext) -> pb.TextFiles:
        await require_worker_id(context, self.worker_id)
        return wire.text_files_to_wire(self.text_files)

    async def Watch(self, request: pb.WatchRequest, context: RpcContext) -> None:
        await require_worker_id(context, self.worker_id)
        async with aclosing(self.reporter.reports()) as reports:
            async for report in reports:
                await context.write(wire.report_to_wire(report))

    async def Change(self, request: pb.ChangeRequest, context: RpcContext) -> pb.Status:
        await require_worker_id(context, self.worker_id)
        if request.HasField("drain"):
            self.status.begin_draining()
            self.drain.begun.set()
        elif self.has_fixed_role:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "this worker's role is fixed")
        elif request.role in get_args(KvRole):
            self.status.set_role(cast(KvRole, request.role))
        else:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "there is no such role")
        return wire.status_to_wire(self.status.status)

    async def Claim(self, claim: pb.AutoscalerLease, context: RpcContext) -> pb.AutoscalerLease:
        """Lets one autoscaler act. Those that call different frontends still share the workers."""
        await require_worker_id(context, self.worker_id)
        if claim.holder == self._lease_holder or now_ms() >= self._lease_expires_ms:
            self._lease_holder = claim.holder
            self._lease_expires_ms = now_ms() + 1000 * claim.seconds
        return pb.AutoscalerLease(holder=self._lease_holder)
