"""Validates the etcd endpoint and certificate flags, and opens gRPC channels from them."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import grpc

from baton.runtime.errors import SetupError
from baton.runtime.host.network import join_address
from baton.runtime.settings.cluster import DiscoverySection

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # By default gRPC backs off for up to two minutes, and a lease lasts seconds.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Ends a connection to a host that has vanished. etcd allows a ping every 5 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5000),
]


def read_certificates(settings: DiscoverySection) -> grpc.ChannelCredentials | None:
    files = settings.etcd_ca_file, settings.etcd_key_file, settings.etcd_cert_file
    ca_file, key_file, cert_file = files
    if bool(cert_file) != bool(key_file):
        raise SetupError("give both --etcd-cert-file and --etcd-key-file, or neither")
    # Check the files first. gRPC accepts any bytes, and then fails to connect without a reason.
    checker = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file:
        with _explain_load_errors(f"--etcd-ca-file {ca_file}", "a PEM certificate"):
            checker.load_verify_locations(ca_file)
    if cert_file:
        flags = f"--etcd-cert-file {cert_file} with --etcd-key-file {key_file}"
        with _explain_load_errors(flags, "a PEM certificate and its unencrypted key"):
            checker.load_cert_chain(cert_file, key_file, password="")  # None would prompt.
    pems = [file.read_bytes() if file else None for file in files]
    return grpc.ssl_channel_credentials(*pems) if any(pems) else None


def open_channel(endpoint: str, certificates: grpc.ChannelCredentials | None) -> grpc.aio.Channel:
    """An endpoint without a scheme, such as `host:2379`, uses TLS if certificates are given."""
    scheme, address = _parse(endpoint)
    if scheme == "http" and certificates:
        raise SetupError(
            f"{endpoint} in --etcd-endpoints would not use the certificates given; "
            f"write https://{address}"
        )
    target = f"dns:///{address}"
    if scheme == "https" or certificates:
        credentials = certificates or grpc.ssl_channel_credentials()
        return grpc.aio.secure_channel(target, credentials, _OPTIONS)
    return grpc.aio.insecure_channel(target, _OPTIONS)


def _parse(endpoint: str) -> tuple[str, str]:
    if "@" in endpoint:
        raise SetupError(
            "--etcd-endpoints takes no credentials; give --etcd-username and --etcd-password"
        )
    with suppress(ValueError):
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        if url.scheme in ("", "http", "https") and url.hostname and url.port:
            return url.scheme, join_address(url.hostname, url.port)
    raise SetupError(
        f"{endpoint!r} in --etcd-endpoints is not host:port, http://host:port or https://host:port"
    )


@contextmanager
def _explain_load_errors(flags: str, expected: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise SetupError(f"cannot use {flags}; give {expected}") from error
    except OSError as error:
        raise SetupError(f"cannot read {flags} ({error.strerror})") from error
