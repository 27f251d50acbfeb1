"""Answering gRPC health checks, and passing one of our own before telling others where we are."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from baton.runtime import rpc
from baton.runtime.cards import Peer
from baton.runtime.errors import SettingsError

_TIMEOUT_S = 10.0


@asynccontextmanager
async def answering(server: grpc.aio.Server, worker: Peer) -> AsyncIterator[None]:
    """Run `server` for the length of the block. When that ends, so do all calls."""
    checks = health.aio.HealthServicer()
    await checks.set(worker.id, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await server.start()
    try:
        await _call_self(worker)
        yield
    finally:
        await server.stop(grace=None)


async def _call_self(worker: Peer) -> None:
    request = health_pb2.HealthCheckRequest(service=worker.id)
    try:
        async with rpc.open_channel(worker.address) as channel:
            stub = health_pb2_grpc.HealthStub(channel)
            await stub.Check(request, timeout=_TIMEOUT_S)  # type: ignore[attr-defined]
    except grpc.aio.AioRpcError as error:
        raise SettingsError(
            f"this worker would advertise {worker.address}, but does not answer there; "
            "--advertise-host must lead to an address that --host listens on"
        ) from error
