"""gRPC as every service uses it, and the one place where its errors become ours."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from baton.runtime.cards import Peer, WorkerId
from baton.runtime.errors import BatonError
from baton.runtime.host.network import join_address, listen
from baton.runtime.rpc.trust import ANYONE, Trust
from baton.runtime.tasks import keep_cancellation

HEARTBEAT_S = 0.5  # A stream with nothing to say says so this often.
SILENCE_S = 2.5  # A peer that is quiet for this long is taken for frozen.

_ADDRESSEE = "baton-worker-id"
_MAX_MESSAGE_BYTES = 256 << 20  # Tokenizers and cache snapshots are far above gRPC's 4 MiB.
_SIZE_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
]
_IDLE_CHANNEL_S = 30.0
_LAST_TURNS, _TURN_S = 20, 0.05
# A caller that froze, or whose host is gone, never hangs up. Its requests would run on.
_PING_OPTIONS = [
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]

_ALIKE = (
    "every service needs the same --cluster-secret or --cluster-ca-file, "
    "or with neither, the same user and state folder"
)
_HUNG_UP = f"it hung up at once, so it is stopping or does not trust this service; {_ALIKE}"
# What gRPC says of a connection that failed, and what that means. The first to match counts.
_MISMATCHES = {
    "WRONG_VERSION_NUMBER": f"it does not use TLS, and this service does; {_ALIKE}",
    "Hostname Verification": "its --cluster-cert-file does not name the host that was dialled",
    "has expired": "its --cluster-cert-file has expired",
    "SSL_ERROR_SSL": f"its certificate is not trusted here; {_ALIKE}",
    "Socket closed": _HUNG_UP,
    "reset by peer": _HUNG_UP,
}

Context = grpc.aio.ServicerContext[Any, Any]


def bind_server(host: str, port: int, trust: Trust) -> tuple[grpc.aio.Server, int]:
    """A server that has not started, and the port that it bound."""
    listen(host, port, "--rpc-port").close()  # gRPC does not say why a bind failed.
    # Left on, port reuse would let two workers share a port and each get half of the calls.
    server = grpc.aio.server(options=[*_SIZE_OPTIONS, *_PING_OPTIONS, ("grpc.so_reuseport", 0)])
    if not (own := trust.identity):
        return server, server.add_insecure_port(join_address(host, port))
    credentials = grpc.ssl_server_credentials(
        [(own.key, own.chain)], own.authority, require_client_auth=True
    )
    return server, server.add_secure_port(join_address(host, port), credentials)


@asynccontextmanager
async def running(server: grpc.aio.Server, *health_names: str) -> AsyncIterator[None]:
    """Run `server`, with health checks, for the length of the block. Then all calls end."""
    checks = health.aio.HealthServicer()
    for name in health_names:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=None)


def open_channel(address: str, trust: Trust = ANYONE) -> grpc.aio.Channel:
    """Raises `Untrusted` rather than dial another machine without TLS or the operator's leave."""
    trust.check_peer(address)
    # Prompts never go through an `http_proxy`, and a new channel inherits no old one's back-off.
    options: list[tuple[str, int | str]] = [
        *_SIZE_OPTIONS,
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_reconnect_backoff_ms", 1000),  # Unset, it grows to two minutes.
    ]
    if not (own := trust.identity):
        return grpc.aio.insecure_channel(address, options)
    if own.peer_name:
        options.append(("grpc.ssl_target_name_override", own.peer_name))
    credentials = grpc.ssl_channel_credentials(own.authority, own.key, own.chain)
    return grpc.aio.secure_channel(address, credentials, options)


def to(worker: Peer) -> tuple[tuple[str, str]]:
    """The metadata of a call to `worker`."""
    return ((_ADDRESSEE, worker.id),)


async def require_addressee(context: Context, worker_id: WorkerId) -> None:
    """Refuse a call meant for an earlier process on this port."""
    if (_ADDRESSEE, worker_id) not in tuple(context.invocation_metadata() or ()):
        await context.abort(grpc.StatusCode.NOT_FOUND, f"its address now belongs to {worker_id}")


class Hangup(Exception):
    """The caller has ended the call."""


def until_hangup() -> AbstractContextManager[None]:
    """For a service's method: a caller that leaves is no error."""
    return suppress(Hangup, grpc.aio.InternalError)


@contextmanager
def failing_as(kind: type[BatonError]) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        keep_cancellation()
        raise kind(explain(error.details() or error.code().name)) from error


def explain(details: str) -> str:
    if details.startswith("Stream removed"):
        return "the connection broke"
    if not details.startswith("failed to connect"):
        return details
    for sign, words in _MISMATCHES.items():
        if sign in details:
            return words
    return f"cannot connect ({details.rpartition(': ')[2]})"  # A long chain ends with the cause.


@asynccontextmanager
async def answered_in_time(kind: type[BatonError]) -> AsyncIterator[Callable[[], None]]:
    """Raises `kind` if the call within fails, or if its peer seems frozen.

    It gives a function to call at each sign of life, which is cheaper than entering anew.
    """
    loop, deadline = asyncio.get_running_loop(), asyncio.timeout(None)
    heard_s = loop.time()
    timer: asyncio.TimerHandle

    def heard() -> None:
        nonlocal heard_s
        heard_s = loop.time()

    # The last second is counted in turns of the loop. While this process is paused or swamped they
    # come late, so there is time to read what the peer has sent meanwhile.
    def check(turns_left: int = _LAST_TURNS) -> None:
        nonlocal timer
        if (left_s := heard_s + SILENCE_S - _LAST_TURNS * _TURN_S - loop.time()) > 0:
            timer = loop.call_later(left_s, check)
        elif turns_left:
            timer = loop.call_later(_TURN_S, check, turns_left - 1)
        else:
            deadline.reschedule(0)

    check()
    try:
        async with deadline:
            with failing_as(kind):
                yield heard
    except TimeoutError:
        raise kind(f"it was silent for {SILENCE_S:g} s") from None
    finally:
        timer.cancel()


async def write(call: grpc.aio.StreamStreamCall[Any, Any], message: Any) -> None:
    """If the call has ended, the message is dropped, and the next read says why."""
    with suppress(asyncio.InvalidStateError):
        await call.write(message)


class Channels:
    """Channels to peers that come and go. Each is shared while in use, and closed once idle."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._channels: dict[Peer, grpc.aio.Channel] = {}
        self._users: Counter[Peer] = Counter()
        self._last_used: dict[Peer, float] = {}

    @asynccontextmanager
    async def to(self, peer: Peer) -> AsyncIterator[grpc.aio.Channel]:
        now = asyncio.get_running_loop().time
        await self._close_unused(before=now() - _IDLE_CHANNEL_S)
        if peer not in self._channels:
            self._channels[peer] = open_channel(peer.address, self._trust)
        self._users[peer] += 1
        try:
            yield self._channels[peer]
        finally:
            self._users[peer] -= 1
            self._last_used[peer] = now()

    async def aclose(self) -> None:
        await self._close_unused(before=float("inf"))

    async def _close_unused(self, before: float) -> None:
        stale = [p for p, used in self._last_used.items() if used < before and not self._users[p]]
        for peer in stale:
            del self._last_used[peer], self._users[peer]
        for channel in [self._channels.pop(peer) for peer in stale]:
            await channel.close()
