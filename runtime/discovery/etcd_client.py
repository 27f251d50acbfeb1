"""The few calls that discovery makes of etcd, on whichever endpoint answers.

Only the stubs come from aetcd: its client has neither TLS nor a second endpoint.
"""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from aetcd import rpc as pb  # type: ignore[import-untyped]

from baton.runtime.errors import Unavailable
from baton.runtime.tasks import keep_cancellation, race

log = logging.getLogger(__name__)

LeaseId = int
_T = TypeVar("_T")

_CALL_TIMEOUT_S = 2.0
_PREAMBLE = re.compile(r"^.*last error: \w+: |^etcdserver: ")
_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,  # What etcd says to a wrong password, or to none.
    grpc.StatusCode.PERMISSION_DENIED,
)


class Refused(Unavailable):
    """etcd answers, but does not let this user in."""


@dataclass(frozen=True, slots=True)
class Login:
    username: str
    password: str


@dataclass(frozen=True, slots=True)
class Listing:
    revision: int
    values: Mapping[bytes, bytes]


class _Endpoint:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.kv, self.leases = pb.KVStub(channel), pb.LeaseStub(channel)
        self.watches, self._auth = pb.WatchStub(channel), pb.AuthStub(channel)
        self._token = ""

    def call(self, method: Any, request: object, timeout_s: float = _CALL_TIMEOUT_S) -> Any:
        # A member that is cut off from the others then fails calls instead of holding them.
        metadata = [("hasleader", "true")]
        if self._token:
            metadata.append(("token", self._token))
        return method(request, metadata=metadata, timeout=timeout_s)

    async def log_in(self, login: Login) -> None:
        request = pb.AuthenticateRequest(name=login.username, password=login.password)
        try:
            self._token = (await self._auth.Authenticate(request, timeout=_CALL_TIMEOUT_S)).token
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                raise
            self._token = ""  # Authentication is off, as it is in an etcd that came back empty.


class EtcdClient:
    """Sees the keys under one prefix.

    A call that fails is made once more, with a new token, on the first endpoint to answer. If that
    fails too, it raises `Unavailable`.
    """

    def __init__(
        self, channels: Mapping[str, grpc.aio.Channel], login: Login | None, prefix: bytes
    ) -> None:
        self.name = f"etcd at {', '.join(channels)}"
        self._endpoints = [_Endpoint(channel) for channel in channels.values()]
        self._login, self._prefix = login, prefix
        self._range = {"key": prefix, "range_end": prefix[:-1] + bytes([prefix[-1] + 1])}
        self._current: _Endpoint | None = None

    async def connect(self) -> None:
        await self._choose_endpoint()

    async def list(self) -> Listing:
        request = pb.RangeRequest(**self._range)
        reply = await self._attempt(lambda at: at.call(at.kv.Range, request))
        values = {pair.key.removeprefix(self._prefix): pair.value for pair in reply.kvs}
        return Listing(reply.header.revision, values)

    async def get(self, key: bytes) -> bytes | None:
        request = pb.RangeRequest(key=self._prefix + key)
        reply = await self._attempt(lambda at: at.call(at.kv.Range, request))
        return reply.kvs[0].value if reply.kvs else None

    async def put(self, key: bytes, value: bytes, lease: LeaseId) -> None:
        request = pb.PutRequest(key=self._prefix + key, value=value, lease=lease)
        await self._attempt(lambda at: at.call(at.kv.Put, request))

    async def delete(self, key: bytes) -> None:
        request = pb.DeleteRangeRequest(key=self._prefix + key)
        await self._attempt(lambda at: at.call(at.kv.DeleteRange, request))

    async def grant(self, lease_s: int) -> LeaseId:
        request = pb.LeaseGrantRequest(TTL=lease_s)
        reply = await self._attempt(lambda at: at.call(at.leases.LeaseGrant, request))
        return LeaseId(reply.ID)

    async def renew(self, lease: LeaseId) -> bool:
        """False if the lease has lapsed, which etcd does not count as an error."""

        async def renew_at(at: _Endpoint) -> bool:
            call = at.call(at.leases.LeaseKeepAlive, iter([pb.LeaseKeepAliveRequest(ID=lease)]))
            replies = [reply async for reply in call]
            return any(reply.TTL > 0 for reply in replies)

        return await self._attempt(renew_at)

    async def wait_for_change(self, revision: int, timeout_s: float) -> None:
        """Return once the listing of `revision` may be stale: a key changed, or the watch ended."""
        if not (at := self._current):
            return
        watch = pb.WatchCreateRequest(**self._range, start_revision=revision + 1)
        call = at.call(at.watches.Watch, iter([pb.WatchRequest(create_request=watch)]), timeout_s)
        try:
            async for reply in call:
                if reply.events or reply.canceled:  # A compaction cancels it.
                    return
        except grpc.aio.AioRpcError:
            keep_cancellation()
        finally:
            call.cancel()

    async def _attempt(self, call: Callable[[_Endpoint], Awaitable[_T]]) -> _T:
        if self._current:
            try:
                return await call(self._current)
            except grpc.aio.AioRpcError as error:
                keep_cancellation()
                log.debug("a call to %s failed: %s", self.name, error.details())
        endpoint = await self._choose_endpoint()
        try:
            return await call(endpoint)
        except grpc.aio.AioRpcError as error:
            keep_cancellation()
            raise _translate(error) from error

    async def _choose_endpoint(self) -> _Endpoint:
        """Asks all at once, since waiting out the frozen ones in turn would cost the lease."""
        answered: list[_Endpoint] = []
        failures: list[Unavailable] = []

        async def ask(at: _Endpoint) -> None:
            try:
                if self._login:
                    await at.log_in(self._login)
                await at.call(at.kv.Range, pb.RangeRequest(**self._range, count_only=True))
                answered.append(at)
            except grpc.aio.AioRpcError as error:
                keep_cancellation()
                failures.append(_translate(error))
                if len(failures) < len(self._endpoints):
                    await asyncio.Event().wait()  # Leave the race to the others.

        self._current = None
        await race(*map(ask, self._endpoints))
        if not answered:
            raise max(failures, key=lambda failure: isinstance(failure, Refused))
        self._current = answered[0]
        return answered[0]


def _translate(error: grpc.aio.AioRpcError) -> Unavailable:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"it was silent for {_CALL_TIMEOUT_S:.0f} s")
    details = " ".join((error.details() or error.code().name).split())
    if "TSI_DATA_CORRUPTED" in details:  # gRPC's word for an alert that follows the handshake.
        return Unavailable("it broke off TLS, as it does for a missing or untrusted certificate")
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return Unavailable("its certificate is not signed by an authority that we trust")
    gist = _PREAMBLE.sub("", details)
    return Refused(gist) if error.code() in _REFUSALS else Unavailable(gist)
