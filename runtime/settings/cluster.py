"""Settings for how services find, reach and authenticate each other."""

import os
from pathlib import Path
from typing import Annotated, Literal

from baton.runtime.errors import SettingsError
from baton.runtime.settings.section import Secret, Section
from baton.runtime.settings.values import CommaList, Port, Text, UserPath


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "baton")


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

    cluster_secret: Annotated[Text | None, Secret()] = None
    """The secret from which services derive their certificates for mutual TLS. Give every service
    the same one. Default: a secret generated for this user, which works on loopback only."""
    cluster_ca_file: UserPath | None = None
    """The CA certificate, for mutual TLS with your own certificates."""
    cluster_cert_file: UserPath | None = None
    """This service's certificate, signed by that CA."""
    cluster_key_file: UserPath | None = None
    """The private key of --cluster-cert-file."""
    cluster_trust: Literal["auto", "insecure"] = "auto"
    """insecure lets services talk without a secret or TLS, even on addresses other than
    loopback."""


class DiscoverySection(Section):
    title = "Discovery and event bus"

    discovery_backend: Literal["auto", "file", "etcd"] = "auto"
    """Where workers register. auto is etcd if --etcd-endpoints is given, and otherwise file."""
    discovery_dir: UserPath | None = None
    """The folder where workers register. Default: ~/.local/state/baton/discovery, or a private
    folder under `baton serve`."""
    etcd_endpoints: CommaList = ()
    """Comma-separated etcd servers, each as host:port or a URL."""
    etcd_username: Text | None = None
    """The user name for etcd's authentication."""
    etcd_password: Annotated[Text | None, Secret()] = None
    """The password of --etcd-username."""
    etcd_ca_file: UserPath | None = None
    """The CA certificate to verify etcd with."""
    etcd_cert_file: UserPath | None = None
    """A client certificate, for mutual TLS with etcd."""
    etcd_key_file: UserPath | None = None
    """The private key of --etcd-cert-file."""
    nats_server: Annotated[CommaList, Secret()] = ()
    """Comma-separated URLs of NATS servers, which carry the workers' reports. Default: routers get
    reports from each worker over gRPC."""

    @property
    def uses_etcd(self) -> bool:
        backend = self.discovery_backend
        return backend == "etcd" or (backend == "auto" and bool(self.etcd_endpoints))

    @property
    def discovery_folder(self) -> Path:
        try:
            return self.discovery_dir or (state_folder() / "discovery").expanduser()
        except RuntimeError:  # There is no HOME, and the user has no entry in /etc/passwd.
            raise SettingsError(
                "this user has no home folder to keep discovery in; "
                "give a --discovery-dir that this user can write"
            ) from None
