"""Runs a gRPC server, and has the checks that its service methods share."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from baton.runtime.cards import WorkerId
from baton.runtime.host.network import join_address, listen
from baton.runtime.rpc.client import MESSAGE_SIZE_OPTIONS, WORKER_ID_HEADER
from baton.runtime.rpc.trust import Trust

_SERVER_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    # With port reuse, two workers could bind the same port and each get half of the calls.
    ("grpc.so_reuseport", 0),
    # A client that is frozen, or whose host is gone, never closes its calls. Keepalive pings
    # detect that, so that its requests are cancelled.
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]

RpcContext = grpc.aio.ServicerContext[Any, Any]


class ClientDisconnected(Exception):
    """The client has ended the call."""


def bind_server(host: str, port: int, trust: Trust) -> tuple[grpc.aio.Server, int]:
    """Returns a server that has not started yet, and the port that it is bound to."""
    listen(host, port, "--rpc-port").close()  # Unlike gRPC, this says why a bind fails.
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    if not (identity := trust.identity):
        return server, server.add_insecure_port(join_address(host, port))
    credentials = grpc.ssl_server_credentials(
        [(identity.key, identity.chain)], identity.authority, require_client_auth=True
    )
    return server, server.add_secure_port(join_address(host, port), credentials)


@asynccontextmanager
async def run_server(server: grpc.aio.Server, *health_names: str) -> AsyncIterator[None]:
    """Runs the server and its health service. Leaving the block cancels every open call."""
    checks = health.aio.HealthServicer()
    for name in health_names:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=None)


async def require_worker_id(context: RpcContext, worker_id: WorkerId) -> None:
    """Aborts a call that was meant for another worker, such as an earlier one on this port."""
    if (WORKER_ID_HEADER, worker_id) not in tuple(context.invocation_metadata() or ()):
        await context.abort(grpc.StatusCode.NOT_FOUND, f"its address now belongs to {worker_id}")


def ignore_disconnect() -> AbstractContextManager[None]:
    """Ends a service method quietly if its client goes away."""
    return suppress(ClientDisconnected, grpc.aio.InternalError)
