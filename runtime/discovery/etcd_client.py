"""A small etcd client for discovery, with authentication and failover between endpoints.

It uses only the gRPC stubs of aetcd, whose own client supports neither TLS nor several endpoints.
"""

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import grpc
from aetcd import rpc as pb  # type: ignore[import-untyped]

from baton.runtime.errors import Unavailable
from baton.runtime.tasks import keep_cancellation, race

log = logging.getLogger(__name__)

PREFIX = "/baton/workers/"
_PREFIX = PREFIX.encode()
_RANGE = {"key": _PREFIX, "range_end": _PREFIX[:-1] + b"0"}  # "0" is the character after "/".
_T = TypeVar("_T")

_CALL_TIMEOUT_S = 2.0
_GRPC_ERROR_PREFIX = re.compile(r"^.*last error: \w+: |^etcdserver: ")
_ACCESS_DENIED_CODES = (
    grpc.StatusCode.INVALID_ARGUMENT,  # etcd's status for a wrong or missing password.
    grpc.StatusCode.PERMISSION_DENIED,
)


class AccessDenied(Unavailable):
    """etcd is reachable, but rejects this user's credentials or permissions."""


class _Endpoint:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.kv, self.leases = pb.KVStub(channel), pb.LeaseStub(channel)
        self.watches, self._auth = pb.WatchStub(channel), pb.AuthStub(channel)
        self._token = ""

    def call(self, method: Any, request: object, timeout_s: float = _CALL_TIMEOUT_S) -> Any:
        # With this header, an etcd member that has lost its quorum fails calls instead of hanging.
        metadata = [("hasleader", "true")]
        if self._token:
            metadata.append(("token", self._token))
        return method(request, metadata=metadata, timeout=timeout_s)

    async def log_in(self, request: pb.AuthenticateRequest) -> None:
        try:
            self._token = (await self._auth.Authenticate(request, timeout=_CALL_TIMEOUT_S)).token
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                raise
            self._token = ""  # Authentication is off, for example after etcd lost its data.


class EtcdClient:
    """Reads and writes the keys under `PREFIX`.

    A failed call is retried once, with a new auth token, on the first endpoint that answers. If the
    retry fails too, it raises `Unavailable`.
    """

    def __init__(
        self, channels: Mapping[str, grpc.aio.Channel], username: str | None, password: str | None
    ) -> None:
        self.name = f"etcd at {', '.join(channels)}"
        self._endpoints = [_Endpoint(channel) for channel in channels.values()]
        self._login = pb.AuthenticateRequest(name=username, password=password)
        self._current: _Endpoint | None = None

    async def list(self) -> tuple[int, dict[bytes, bytes]]:
        request = pb.RangeRequest(**_RANGE)
        reply = await self._with_failover(lambda etcd: etcd.call(etcd.kv.Range, request))
        values = {pair.key.removeprefix(_PREFIX): pair.value for pair in reply.kvs}
        return reply.header.revision, values

    async def get(self, key: bytes) -> bytes | None:
        request = pb.RangeRequest(key=_PREFIX + key)
        reply = await self._with_failover(lambda etcd: etcd.call(etcd.kv.Range, request))
        return reply.kvs[0].value if reply.kvs else None

    async def put_with_lease(self, key: bytes, value: bytes, lease_s: float) -> int:
        """Store a key under a new lease, and return the lease's id."""
        grant = pb.LeaseGrantRequest(TTL=math.ceil(lease_s))
        lease = await self._with_failover(lambda etcd: etcd.call(etcd.leases.LeaseGrant, grant))
        put = pb.PutRequest(key=_PREFIX + key, value=value, lease=lease.ID)
        await self._with_failover(lambda etcd: etcd.call(etcd.kv.Put, put))
        return int(lease.ID)

    async def delete(self, key: bytes) -> None:
        request = pb.DeleteRangeRequest(key=_PREFIX + key)
        await self._with_failover(lambda etcd: etcd.call(etcd.kv.DeleteRange, request))

    async def renew(self, lease: int) -> bool:
        """Return False if the lease has already expired. etcd does not treat that as an error."""

        async def keep_alive(etcd: _Endpoint) -> bool:
            call = etcd.call(etcd.leases.LeaseKeepAlive, iter([pb.LeaseKeepAliveRequest(ID=lease)]))
            replies = [reply async for reply in call]
            return any(reply.TTL > 0 for reply in replies)

        return await self._with_failover(keep_alive)

    async def wait_for_change(self, revision: int, timeout_s: float) -> None:
        """Return when a key changes after `revision`, or when the watch ends for any reason."""
        if not (etcd := self._current):
            return
        watch = pb.WatchRequest(create_request={**_RANGE, "start_revision": revision + 1})
        call = etcd.call(etcd.watches.Watch, iter([watch]), timeout_s)
        try:
            async for reply in call:
                if reply.events or reply.canceled:  # A compaction cancels it.
                    return
        except grpc.aio.AioRpcError:
            keep_cancellation()
        finally:
            call.cancel()

    async def _with_failover(self, call: Callable[[_Endpoint], Awaitable[_T]]) -> _T:
        if self._current:
            try:
                return await call(self._current)
            except grpc.aio.AioRpcError as error:
                keep_cancellation()
                log.debug("a call to %s failed: %s", self.name, error.details())
        endpoint = await self.connect()
        try:
            return await call(endpoint)
        except grpc.aio.AioRpcError as error:
            keep_cancellation()
            raise _translate(error) from error

    async def connect(self) -> _Endpoint:
        """Switch to the first endpoint that answers. Trying each in turn could outlast a lease."""
        answered: list[_Endpoint] = []
        failures: list[Unavailable] = []

        async def probe(etcd: _Endpoint) -> None:
            try:
                if self._login.name:
                    await etcd.log_in(self._login)
                await etcd.call(etcd.kv.Range, pb.RangeRequest(**_RANGE, count_only=True))
                answered.append(etcd)
            except grpc.aio.AioRpcError as error:
                keep_cancellation()
                failures.append(_translate(error))
                if len(failures) < len(self._endpoints):
                    await asyncio.Event().wait()  # Stay pending, as another endpoint may answer.

        self._current = None
        await race(*map(probe, self._endpoints))
        if not answered:
            raise max(failures, key=lambda failure: isinstance(failure, AccessDenied))
        self._current = answered[0]
        return answered[0]


def _translate(error: grpc.aio.AioRpcError) -> Unavailable:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"it was silent for {_CALL_TIMEOUT_S:.0f} s")
    details = " ".join((error.details() or error.code().name).split())
    if "TSI_DATA_CORRUPTED" in details:  # How gRPC reports a TLS alert after the handshake.
        return Unavailable("it broke off TLS, as it does for a missing or untrusted certificate")
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return Unavailable("its certificate is not signed by an authority that we trust")
    reason = _GRPC_ERROR_PREFIX.sub("", details)
    return AccessDenied(reason) if error.code() in _ACCESS_DENIED_CODES else Unavailable(reason)
