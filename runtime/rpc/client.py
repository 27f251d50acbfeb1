"""Opens gRPC channels, and turns the errors of calls into Baton's errors."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import grpc

from baton.runtime.cards import Peer
from baton.runtime.errors import BatonError
from baton.runtime.rpc.trust import LOOPBACK_ONLY, Trust
from baton.runtime.tasks import keep_cancellation

# Every call to a worker names that worker in this header. A new process that has taken over a
# dead worker's port can then refuse calls that were meant for the dead one.
WORKER_ID_HEADER = "baton-worker-id"
_IDLE_CHANNEL_S = 30.0
_MAX_MESSAGE_BYTES = 256 << 20  # Tokenizers and cache snapshots are far above gRPC's 4 MiB.
MESSAGE_SIZE_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # Prompts must never go through an `http_proxy`.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's back-off.
    ("grpc.max_reconnect_backoff_ms", 1000),  # By default, it grows to two minutes.
]

_REMEDY = (
    "every service needs the same --cluster-secret or --cluster-ca-file, "
    "or with neither, the same user and state folder"
)
_HUNG_UP = f"it hung up at once, so it is stopping or does not trust this service; {_REMEDY}"
# Text in gRPC's connection errors, and what it means for an operator. The first match is used.
_CONNECTION_ERRORS = {
    "WRONG_VERSION_NUMBER": f"it does not use TLS, and this service does; {_REMEDY}",
    "Hostname Verification": "its --cluster-cert-file does not name the host that was dialled",
    "has expired": "its --cluster-cert-file has expired",
    "SSL_ERROR_SSL": f"its certificate is not trusted here; {_REMEDY}",
    "Socket closed": _HUNG_UP,
    "reset by peer": _HUNG_UP,
}


def open_channel(address: str, trust: Trust = LOOPBACK_ONLY) -> grpc.aio.Channel:
    """Raises `Untrusted` if the address is on another host and `trust` covers only loopback."""
    trust.check_peer(address)
    if not (identity := trust.identity):
        return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
    options = list(_CHANNEL_OPTIONS)
    if identity.peer_name:
        options.append(("grpc.ssl_target_name_override", identity.peer_name))
    credentials = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.chain)
    return grpc.aio.secure_channel(address, credentials, options)


def addressed_to(worker: Peer) -> tuple[tuple[str, str]]:
    """The metadata that every call to `worker` must carry."""
    return ((WORKER_ID_HEADER, worker.id),)


@contextmanager
def rpc_errors_as(error_type: type[BatonError]) -> Iterator[None]:
    """Raises `error_type`, with a message for an operator, if a call in the block fails."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        keep_cancellation()
        raise error_type(_explain(error.details() or error.code().name)) from error


def _explain(details: str) -> str:
    if details.startswith("Stream removed"):
        return "the connection broke"
    if not details.startswith("failed to connect"):
        return details
    for text, explanation in _CONNECTION_ERRORS.items():
        if text in details:
            return explanation
    return f"cannot connect ({details.rpartition(': ')[2]})"  # gRPC puts the root cause last.


async def write_if_open(call: grpc.aio.StreamStreamCall[Any, Any], message: Any) -> None:
    """Drops the message if the call has ended. The next read then raises the call's error."""
    with suppress(asyncio.InvalidStateError):
        await call.write(message)


class ChannelPool:
    """One channel for each peer. Calls share it, and it is closed once it has been idle."""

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
