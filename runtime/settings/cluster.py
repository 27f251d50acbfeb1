"""Settings for how services find, reach and authenticate each other."""

from pathlib import Path
from typing import Annotated, Literal

from baton.runtime.errors import SettingsError
from baton.runtime.host.private_files import state_folder
from baton.runtime.settings.section import SECRET, Section
from baton.runtime.settings.values import CommaList, Port, Text, UserPath


class RpcSection(Section):
    title = "gRPC"

    rpc_port: Port = 0
    """The gRPC port. 0 picks a free port."""


class AdvertiseSection(Section):
    title = "Worker address"

    advertise_host: Text | None = None
    """The address at which other services reach this worker. Default: --host, or the machine's
    host name if --host is 0.0.0.0."""


class TrustSection(Section):
    title = "Trust between services"

    cluster_secret: Annotated[Text | None, SECRET] = None
    """The secret from which services derive their certificates for mutual TLS. Give every service
    the same one. Default: a secret generated for this user, which works on loopback only."""
    cluster_ca_file: UserPath | None = None
    """The CA certificate, for mutual TLS with your own certificates. This file and the next two
    are PEM, and are read once, at startup."""
    cluster_cert_file: UserPath | None = None
    """This service's certificate, signed by that CA."""
    cluster_key_file: UserPath | None = None
    """The private key of --cluster-cert-file, with no passphrase."""
    cluster_trust: Literal["auto", "insecure"] = "auto"
    """insecure lets services talk without a secret or TLS, even beyond loopback."""


class DiscoverySection(Section):
    title = "Discovery and event bus"

    discovery_backend: Literal["auto", "file", "etcd"] = "auto"
    """Where workers register. auto is etcd if --etcd-endpoints is given, and otherwise file."""
    discovery_dir: UserPath | None = None
    """The folder where workers register. Default: ~/.local/state/baton/discovery, or a private
    folder under `baton serve`."""
    etcd_endpoints: CommaList = ()
    """Comma-separated etcd servers, each as host:port, http://host:port or https://host:port.
    Baton uses the first that answers, and moves on to the next if it fails."""
    etcd_username: Text | None = None
    """An etcd user who may read and write the prefix /baton/workers/. Routers only read it."""
    etcd_password: Annotated[Text | None, SECRET] = None
    """The password of --etcd-username."""
    etcd_ca_file: UserPath | None = None
    """The PEM certificate of the CA that signed etcd's. With any of the --etcd-*-file flags,
    host:port means TLS and http:// is refused."""
    etcd_cert_file: UserPath | None = None
    """A PEM client certificate, for mutual TLS with etcd. It is read once, at startup."""
    etcd_key_file: UserPath | None = None
    """The private key of --etcd-cert-file, with no passphrase."""
    nats_server: Annotated[CommaList, SECRET] = ()
    """Comma-separated NATS servers to carry the workers' reports, each as nats://host:port or
    tls://host:port. Credentials go before the host, percent-encoded, as user:password@ or token@.
    TLS trusts the system's CAs, or those in SSL_CERT_FILE. Name every member of a NATS cluster,
    because Baton connects to no others. Default: routers get reports from each worker over gRPC."""

    @property
    def chosen_backend(self) -> str:
        automatic = "etcd" if self.etcd_endpoints else "file"
        return automatic if self.discovery_backend == "auto" else self.discovery_backend

    @property
    def discovery_folder(self) -> Path:
        try:
            return self.discovery_dir or (state_folder() / "discovery").expanduser()
        except RuntimeError:  # There is no HOME, and the user has no entry in /etc/passwd.
            raise SettingsError(
                "this user has no home folder to keep discovery in; "
                "give a --discovery-dir that this user can write"
            ) from None
