"""How services authenticate each other: by mutual TLS, from a shared secret or certificates."""

from dataclasses import dataclass
from typing import Self

from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.host.local_secret import local_secret
from baton.runtime.host.network import is_loopback
from baton.runtime.rpc.certificates import Identity, derive_identity, read_identity
from baton.runtime.settings.cluster import TrustSection

_REMEDY = (
    "give every service the same --cluster-secret (or --cluster-ca-file, --cluster-cert-file and "
    "--cluster-key-file), or on a private network use --cluster-trust insecure"
)


class Untrusted(Unavailable):
    """The peer is on another host, and there is no secret or certificate to verify it with."""


@dataclass(frozen=True, slots=True)
class Trust:
    identity: Identity | None = None  # If set, every connection uses mutual TLS.
    is_local: bool = True  # If so, only loopback addresses are allowed.

    @classmethod
    def of(cls, settings: TrustSection) -> Self:
        return cls.given_in(settings) or cls.local(local_secret())

    @classmethod
    def given_in(cls, settings: TrustSection) -> Self | None:
        identity = _identity(settings)
        is_given = identity or settings.cluster_trust == "insecure"
        return cls(identity, is_local=False) if is_given else None

    @classmethod
    def local(cls, secret: str) -> Self:
        """Trust from a secret that was generated on this host, which other hosts do not have."""
        return cls(derive_identity(secret))

    def allows(self, host: str) -> bool:
        return not self.is_local or is_loopback(host)

    def check_own(self, host: str, flag: str) -> None:
        """Checks an address that this service will listen on or advertise."""
        if not self.allows(host):
            raise SettingsError(f"{flag} {host} is for other hosts, which need a secret; {_REMEDY}")

    def check_peer(self, address: str) -> None:
        if not self.allows(address.rpartition(":")[0].strip("[]")):
            raise Untrusted(f"{address} is off loopback, where anyone could answer; {_REMEDY}")


LOOPBACK_ONLY = Trust()  # No TLS, and no address other than loopback.


def _identity(settings: TrustSection) -> Identity | None:
    files = {
        "--cluster-ca-file": settings.cluster_ca_file,
        "--cluster-cert-file": settings.cluster_cert_file,
        "--cluster-key-file": settings.cluster_key_file,
    }
    secret, given = settings.cluster_secret, {flag: file for flag, file in files.items() if file}
    if not (secret or given):
        return None
    ways = ["--cluster-secret"] * bool(secret) + list(given)[:1]
    ways += ["--cluster-trust insecure"] * (settings.cluster_trust == "insecure")
    if len(ways) > 1:
        raise SettingsError(f"{' and '.join(ways)} exclude each other; give one of them")
    if not secret and (missing := [flag for flag in files if flag not in given]):
        raise SettingsError(f"{ways[0]} is one of three files; add {' and '.join(missing)}")
    return derive_identity(secret) if secret else read_identity(*given.values())
