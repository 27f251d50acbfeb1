"""Checks how services reach each other: etcd, NATS or the discovery folder, and TLS credentials.

It connects to each etcd and NATS address with the user's credentials, which it never shows.
"""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial

from baton.cli.doctor.finding import Finding, failure_from_error, pluralize
from baton.cli.doctor.isolation import check_isolated, nearest_existing
from baton.frontend.http.tls import load_tls
from baton.runtime.errors import SetupError
from baton.runtime.rpc.trust import Trust, Untrusted
from baton.runtime.settings.cluster import DiscoverySection
from baton.runtime.settings.commands import ServeSettings
from baton.runtime.settings.frontend import AccessSection
from baton.runtime.settings.options import OPTIONS

_ADDRESSES = {"etcd": OPTIONS["etcd_endpoints"], "nats": OPTIONS["nats_server"]}


def check_discovery(settings: DiscoverySection) -> list[Finding]:
    if settings.chosen_backend == "etcd":
        return _check_service("etcd", settings)
    return [_check_folder(settings)] if settings.chosen_backend == "file" else []


def check_nats(settings: DiscoverySection) -> list[Finding]:
    return _check_service("nats", settings) if settings.nats_server else []


def _check_folder(settings: DiscoverySection) -> Finding:
    try:
        folder = settings.discovery_folder.absolute()
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except SetupError:
        problem = "this user has no home folder to keep discovery in"
    except OSError as error:
        problem = f"cannot use {folder} for discovery ({error.strerror})"
    else:
        return Finding("ok", "discovery", f"workers can register in {folder}")
    remedy = "give a --discovery-dir that this user can write"
    if settings.discovery_dir:
        return Finding("failure", "discovery", problem, remedy)
    return Finding("warning", "discovery", f"{problem}; only `baton serve` can start", remedy)


def _check_service(check: str, settings: DiscoverySection) -> list[Finding]:
    remedy = f"check {_ADDRESSES[check].flag}, and that Baton's libraries load"
    attempt = partial(_try_addresses, check, settings)
    return check_isolated(check, attempt, "the client failed", remedy)


def _try_addresses(check: str, settings: DiscoverySection) -> list[Finding]:
    connect, key = _connect_etcd if check == "etcd" else _connect_nats, _ADDRESSES[check].key

    async def attempt(*addresses: str) -> Finding:
        try:
            return Finding("ok", check, await connect(settings.replace(**{key: addresses})))
        except SetupError as error:
            return failure_from_error(check, error, f"correct {OPTIONS[key].flag} and its options")

    async def attempt_all(addresses: tuple[str, ...]) -> list[Finding]:
        together = await attempt(*addresses)
        if together.level != "ok" or len(addresses) == 1:
            return [together]
        # One live address is enough for a worker, so try each to find a dead spare.
        each = await asyncio.gather(*map(attempt, addresses))
        return [Finding("warning", check, f.message, f.remedy) if f.remedy else f for f in each]

    return asyncio.run(attempt_all(getattr(settings, key)))


async def _connect_etcd(settings: DiscoverySection) -> str:
    from baton.wiring.connections import open_discovery

    async with open_discovery(settings) as discovery, aclosing(discovery.watch()) as listings:
        workers = pluralize(len(await anext(listings)), "worker")
    return f"etcd at {', '.join(settings.etcd_endpoints)} answers, and lists {workers}"


async def _connect_nats(settings: DiscoverySection) -> str:
    from baton.runtime.events.nats_connection import NatsConnection

    connection = NatsConnection(settings.nats_server)
    async with connection.opened():
        return f"{connection.name} accepts the connection"  # The name has no credentials.


def check_trust(settings: ServeSettings) -> Iterator[Finding]:
    try:
        trust = Trust.given_in(settings) or Trust()  # The doctor must not create a secret.
        if settings.router_endpoint:
            trust.check_peer(settings.router_endpoint)
    except (SetupError, Untrusted) as error:
        yield failure_from_error("trust", error, "correct the --cluster-* flags")
        return
    if trust.identity:
        source = "--cluster-secret" if settings.cluster_secret else "--cluster-ca-file"
        yield Finding("ok", "trust", f"services use mutual TLS, under {source}")
    elif not trust.is_local:
        message = "anyone who can reach a worker or router may use it, and nothing is encrypted"
        yield Finding("warning", "trust", message, "replace --cluster-trust with --cluster-secret")
    else:
        message = (
            "workers and routers stay on loopback, under mutual TLS with a secret made for "
            "this user; other addresses need a --cluster-secret"
        )
        yield Finding("note", "trust", message)
    if settings.kv_transport == "ucx":
        message = "UCX may open TCP ports, which authenticate nobody"
        yield Finding("warning", "trust", message, "use --kv-transport auto, which opens none")


def check_https(settings: AccessSection) -> Iterator[Finding]:
    try:
        if load_tls(settings):
            yield Finding("ok", "https", f"the API speaks TLS, with {settings.ssl_certfile}")
    except SetupError as error:
        yield failure_from_error("https", error, "correct the --ssl-* flags")
