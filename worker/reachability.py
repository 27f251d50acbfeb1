"""Checks that a worker answers at the address that it will advertise, before it registers."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.runtime.cards import Peer
from baton.runtime.errors import SettingsError
from baton.runtime.rpc.client import open_channel
from baton.runtime.rpc.trust import Trust

_TIMEOUT_S = 10.0


async def require_reachable(worker: Peer, trust: Trust) -> None:
    request = health_pb2.HealthCheckRequest(service=worker.id)
    try:
        async with open_channel(worker.address, trust) as channel:
            stub = health_pb2_grpc.HealthStub(channel)
            await stub.Check(request, timeout=_TIMEOUT_S)  # type: ignore[attr-defined]
    except grpc.aio.AioRpcError as error:
        if "Hostname Verification" in (error.details() or ""):
            raise SettingsError(
                f"this worker would advertise {worker.address}, a host that its "
                "--cluster-cert-file does not name; change that file or --advertise-host"
            ) from error
        raise SettingsError(
            f"this worker would advertise {worker.address}, but does not answer there "
            f"({error.code().name}); --advertise-host must lead to an address "
            "that --host listens on"
        ) from error
