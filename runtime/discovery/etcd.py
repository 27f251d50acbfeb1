"""Discovery through etcd.

A worker stores its record under `/baton/workers/<worker id>` with a 5 s lease, which it renews
every second. Watchers list the keys after each change, and at least once in each lease period.

If etcd cannot be used at start-up, the process exits. During a later outage, watchers keep their
last list and find no new workers; the outage and its end are each logged once. If etcd comes back
empty, workers register again, and watchers keep the missing ones for one more lease period.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import NoReturn

from baton.runtime.cards import WorkerCard
from baton.runtime.discovery import protocol
from baton.runtime.discovery.etcd_client import PREFIX, AccessDenied, EtcdClient
from baton.runtime.discovery.etcd_endpoints import open_channel, read_certificates
from baton.runtime.discovery.protocol import Discovery, Members, card_from_record, card_to_record
from baton.runtime.errors import SettingsError, SetupError, Unavailable
from baton.runtime.settings.cluster import DiscoverySection
from baton.runtime.tasks import in_background

log = logging.getLogger(__name__)

_STARTUP_TIMEOUT_S = 2.0  # An etcd that starts at the same time may not be listening yet.
_DEREGISTER_TIMEOUT_S = 1.0
_RETRY_S = 0.25
_MIN_LIST_INTERVAL_S = 0.02  # So that a burst of changes causes only a few listings.


@asynccontextmanager
async def open_etcd(settings: DiscoverySection) -> AsyncIterator[Discovery]:
    """Connect to etcd. Raises `SetupError` if it cannot be used now."""
    if not settings.etcd_endpoints:
        raise SettingsError("--discovery-backend etcd needs --etcd-endpoints")
    if bool(settings.etcd_username) != bool(settings.etcd_password):
        raise SetupError("give both --etcd-username and --etcd-password, or neither")
    certificates = read_certificates(settings)
    async with AsyncExitStack() as stack:
        channels = {
            endpoint: await stack.enter_async_context(open_channel(endpoint, certificates))
            for endpoint in settings.etcd_endpoints
        }
        client = EtcdClient(channels, settings.etcd_username, settings.etcd_password)
        await _connect(client)
        yield EtcdDiscovery(client)


class EtcdDiscovery:
    def __init__(self, client: EtcdClient) -> None:
        self._client, self._lease_s = client, protocol.LEASE_S
        self._unreadable: set[bytes] = set()
        self._failing: set[object] = set()  # Registrations and watches whose last call failed.

    @property
    def is_up(self) -> bool:
        return not self._failing

    @asynccontextmanager
    async def register(self, card: WorkerCard) -> AsyncIterator[None]:
        key, record, lease = card.id.encode(), card_to_record(card), None
        with self._surviving_outage(key), _explain_access_denied(self._client):
            lease = await self._client.put_with_lease(key, record, self._lease_s)
        try:
            async with in_background(self._renew_lease(key, record, lease)):
                yield
        finally:
            self._failing.discard(key)
            with suppress(Unavailable, TimeoutError):  # If this fails, the lease expires.
                async with asyncio.timeout(_DEREGISTER_TIMEOUT_S):
                    await self._client.delete(key)

    async def watch(self) -> AsyncGenerator[Members]:
        # etcd's watch is only a signal to list the keys again. Changes, broken watches,
        # compactions and data loss are thus all handled alike, and no event can be missed.
        known: Members | None = None
        revision, keep_missing_until = 0, 0.0
        while True:
            new_revision, records = await self._list()
            if new_revision < revision:  # etcd has lost its data. Workers will register again.
                keep_missing_until = time.monotonic() + self._lease_s
            revision, members = new_revision, self._members_in(records)
            if known and time.monotonic() < keep_missing_until:
                members = {**known, **members}
            if members != known:
                known = members
                yield members
            await asyncio.sleep(_MIN_LIST_INTERVAL_S)
            # With a timeout, because a frozen endpoint is as silent as a cluster without changes.
            await self._client.wait_for_change(revision, timeout_s=self._lease_s)

    async def _renew_lease(self, key: bytes, record: bytes, lease: int | None) -> NoReturn:
        while True:
            await asyncio.sleep(self._lease_s / 5)
            with self._surviving_outage(key):
                is_held = lease is not None and await self._client.renew(lease)
                if not is_held or await self._client.get(key) != record:
                    lease = await self._client.put_with_lease(key, record, self._lease_s)
                    log.info("registered again with %s", self._client.name)

    async def _list(self) -> tuple[int, dict[bytes, bytes]]:
        caller = object()
        try:
            while True:
                with self._surviving_outage(caller):
                    return await self._client.list()
                await asyncio.sleep(_RETRY_S)
        finally:
            self._failing.discard(caller)

    def _members_in(self, records: dict[bytes, bytes]) -> Members:
        cards, unreadable = [], set()
        for key, record in records.items():
            try:
                cards.append(card_from_record(record))
            except ValueError:
                unreadable.add(key)
        for key in unreadable - self._unreadable:
            name = PREFIX + key.decode(errors="replace")
            log.warning("ignoring %s in etcd: it is unreadable, or from another release", name)
        self._unreadable = unreadable
        return {card.id: card for card in cards}

    @contextmanager
    def _surviving_outage(self, caller: object) -> Iterator[None]:
        """Suppress `Unavailable`, and log the start and the end of an outage once each."""
        name = self._client.name
        try:
            yield
        except Unavailable as error:
            if not self._failing:
                log.warning("%s is unavailable (%s); continuing without it", name, error)
            self._failing.add(caller)
        else:
            if self._failing == {caller}:
                log.info("%s is back", name)
            self._failing.discard(caller)


async def _connect(client: EtcdClient) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_S
    while True:
        try:
            with _explain_access_denied(client):
                await client.connect()
            return
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"cannot reach {client.name} ({error}); start it, or check --etcd-endpoints "
                    "and, for TLS, --etcd-ca-file, --etcd-cert-file and --etcd-key-file"
                ) from error
        await asyncio.sleep(_RETRY_S)


@contextmanager
def _explain_access_denied(client: EtcdClient) -> Iterator[None]:
    try:
        yield
    except AccessDenied as error:
        raise SetupError(
            f"{client.name} refused us ({error}); give the --etcd-username and --etcd-password "
            f"of a user who may read and write {PREFIX}"
        ) from error
