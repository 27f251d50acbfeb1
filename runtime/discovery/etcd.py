"""Discovery through etcd: one key per worker, held by a lease."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

from baton.runtime.cards import WorkerCard
from baton.runtime.discovery.etcd_client import EtcdClient, LeaseId, Listing, Login, Refused
from baton.runtime.discovery.etcd_endpoints import open_channel, read_certificates
from baton.runtime.discovery.protocol import Discovery, Members, card_from_record, card_to_record
from baton.runtime.errors import SetupError, Unavailable
from baton.runtime.tasks import in_background

log = logging.getLogger(__name__)

_PREFIX = "/baton/workers/"
_START_PATIENCE_S = 2.0  # An etcd that was started along with us may not listen yet.
_LEAVE_PATIENCE_S = 1.0
_RETRY_S = 0.25
_SHORTEST_GAP_S = 0.02  # Between listings, so that a burst of changes costs few of them.


@asynccontextmanager
async def open_etcd(
    endpoints: Sequence[str],
    *,
    username: str | None = None,
    password: str | None = None,
    ca_file: Path | None = None,
    cert_file: Path | None = None,
    key_file: Path | None = None,
    lease_s: float = 5.0,
) -> AsyncIterator[Discovery]:
    """Raises `SetupError` if etcd cannot be used now. Later outages are outlived."""
    if not endpoints:
        raise SetupError("discovery through etcd needs --etcd-endpoints")
    if bool(username) != bool(password):
        raise SetupError("give both --etcd-username and --etcd-password, or neither")
    login = Login(username, password) if username and password else None
    certificates = read_certificates(ca_file, cert_file, key_file)
    async with AsyncExitStack() as stack:
        channels = {
            endpoint: await stack.enter_async_context(open_channel(endpoint, certificates))
            for endpoint in endpoints
        }
        client = EtcdClient(channels, login, _PREFIX.encode())
        await _connect(client)
        yield EtcdDiscovery(client, lease_s)


class EtcdDiscovery:
    def __init__(self, client: EtcdClient, lease_s: float) -> None:
        self._client, self._lease_s = client, lease_s
        self._unreadable: set[bytes] = set()
        self._failing: set[object] = set()  # The keys and watches that etcd last failed.

    @property
    def is_up(self) -> bool:
        return not self._failing

    @asynccontextmanager
    async def register(self, card: WorkerCard) -> AsyncIterator[None]:
        key, record, lease = card.id.encode(), card_to_record(card), None
        try:
            lease = await self._claim(key, record)
        except Refused as error:
            raise _refusal(self._client, error) from error
        except Unavailable as error:
            self._note_failure(key, error)
        try:
            async with in_background(self._keep_lease(key, record, lease)):
                yield
        finally:
            self._failing.discard(key)
            with suppress(Unavailable, TimeoutError):  # The lease then lapses by itself.
                async with asyncio.timeout(_LEAVE_PATIENCE_S):
                    await self._client.delete(key)

    async def watch(self) -> AsyncGenerator[Members]:
        # etcd's watch only says when to list again. So a change, a cut, a compaction and a new
        # history all take one path, and no event can be missed.
        known: Members | None = None
        revision, forgiving_until = 0, 0.0
        while True:
            listing = await self._list()
            if listing.revision < revision:  # etcd has lost data, and members will write it again.
                forgiving_until = time.monotonic() + self._lease_s
            revision, members = listing.revision, self._members_in(listing)
            if known and time.monotonic() < forgiving_until:
                members = {**known, **members}
            if members != known:
                known = members
                yield members
            await asyncio.sleep(_SHORTEST_GAP_S)
            # Not for ever: the watch of a frozen endpoint looks like that of a quiet cluster.
            await self._client.wait_for_change(revision, timeout_s=self._lease_s)

    async def _claim(self, key: bytes, record: bytes) -> LeaseId:
        lease = await self._client.grant(math.ceil(self._lease_s))
        await self._client.put(key, record, lease)
        return lease

    async def _keep_lease(self, key: bytes, record: bytes, lease: LeaseId | None) -> NoReturn:
        while True:
            await asyncio.sleep(self._lease_s / 5)
            try:
                is_held = lease is not None and await self._client.renew(lease)
                if not is_held or await self._client.get(key) != record:
                    lease = await self._claim(key, record)
                    log.info("registered again with %s", self._client.name)
                self._note_success(key)
            except Unavailable as error:
                self._note_failure(key, error)

    async def _list(self) -> Listing:
        """Waits out an outage."""
        caller = object()
        try:
            while True:
                try:
                    listing = await self._client.list()
                except Unavailable as error:
                    self._note_failure(caller, error)
                    await asyncio.sleep(_RETRY_S)
                else:
                    self._note_success(caller)
                    return listing
        finally:
            self._failing.discard(caller)

    def _members_in(self, listing: Listing) -> Members:
        cards, unreadable = [], set()
        for key, record in listing.values.items():
            try:
                cards.append(card_from_record(record))
            except ValueError:
                unreadable.add(key)
        for key in unreadable - self._unreadable:
            name = _PREFIX + key.decode(errors="replace")
            log.warning("ignoring %s in etcd: it is unreadable, or from another release", name)
        self._unreadable = unreadable
        return {card.id: card for card in cards}

    def _note_failure(self, caller: object, error: Unavailable) -> None:
        if not self._failing:
            log.warning("%s is unavailable (%s); carrying on without it", self._client.name, error)
        self._failing.add(caller)

    def _note_success(self, caller: object) -> None:
        if self._failing == {caller}:
            log.info("%s is back", self._client.name)
        self._failing.discard(caller)


async def _connect(client: EtcdClient) -> None:
    deadline = time.monotonic() + _START_PATIENCE_S
    while True:
        try:
            return await client.connect()
        except Refused as error:
            raise _refusal(client, error) from error
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"cannot reach {client.name} ({error}); start it, or check --etcd-endpoints "
                    "and, for TLS, --etcd-ca-file, --etcd-cert-file and --etcd-key-file"
                ) from error
        await asyncio.sleep(_RETRY_S)


def _refusal(client: EtcdClient, error: Refused) -> SetupError:
    return SetupError(
        f"{client.name} refused us ({error}); give the --etcd-username and --etcd-password "
        f"of a user who may read and write {_PREFIX}"
    )
