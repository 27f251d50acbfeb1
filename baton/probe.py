"""A health check for containers: `python -m baton.probe TARGET`.

TARGET is a frontend's URL, or the gRPC host:port of a worker or router. The probe reads its TLS
settings from the BATON_* variables, which a container shares with its service, so give those as
variables and not as flags. With none, it uses this user's local secret. It uses HTTPS if
BATON_SSL_CERTFILE is set, without verifying the certificate, and never goes through a proxy.

It runs every few seconds, so it imports only what its target needs.
"""

import os
import sys
from contextlib import closing
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from http.client import HTTPConnection

    import grpc

    from baton.runtime.rpc.certificates import Identity
    from baton.runtime.rpc.trust import Trust

TIMEOUT_S = 3.0
_USAGE = "give one target: http://HOST:PORT/health for a frontend, or HOST:PORT for gRPC"


def check_http(url: str) -> str | None:
    """Returns what is wrong, or None if the service is healthy."""
    from http.client import HTTPException

    try:
        parts = urlsplit(url)
        is_tls = parts.scheme == "https" or bool(os.environ.get("BATON_SSL_CERTFILE"))
        with closing(_connection(parts.netloc, is_tls)) as connection:
            connection.request("GET", parts.path or "/health")
            response = connection.getresponse()
    except (OSError, ValueError, HTTPException) as error:
        return str(error)
    return None if response.status == 200 else f"it answers {response.status} {response.reason}"


def _connection(address: str, is_tls: bool) -> "HTTPConnection":
    import ssl
    from http.client import HTTPConnection, HTTPSConnection

    if not is_tls:
        return HTTPConnection(address, timeout=TIMEOUT_S)
    # The certificate is for the public name and not for this address. Nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(address, timeout=TIMEOUT_S, context=context)


def check_grpc(address: str) -> str | None:
    """Returns what is wrong, or None if the service is healthy."""
    from baton.runtime.errors import SetupError

    try:
        trust = _trust()
    except SetupError as error:
        return str(error)
    problem = _call_health(address, trust.identity)
    if trust.is_local and "WRONG_VERSION_NUMBER" in (problem or ""):
        return _call_health(address, None)  # The service has --cluster-trust insecure as a flag.
    return problem


def _trust() -> "Trust":
    """The service's own credentials, provided that it has the same variables and user."""
    from baton.runtime.host.local_secret import existing_local_secret
    from baton.runtime.rpc.trust import Trust
    from baton.runtime.settings.commands import ServiceSettings
    from baton.runtime.settings.sources import load_settings

    if any(name.startswith(("BATON_CLUSTER_", "BATON_CONFIG")) for name in os.environ) and (
        given := Trust.given_in(load_settings(ServiceSettings, {}, os.environ))
    ):
        return given
    return Trust.local(secret) if (secret := existing_local_secret()) else Trust()


def _call_health(address: str, identity: "Identity | None") -> str | None:
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    try:
        with _channel(address, identity) as channel:
            stub = HealthStub(channel)
            reply = stub.Check(HealthCheckRequest(), timeout=TIMEOUT_S)  # type: ignore[attr-defined]
    except grpc.RpcError as error:
        return error.details() or error.code().name
    status = HealthCheckResponse.ServingStatus.Name(reply.status)
    return None if status == "SERVING" else f"it answers {status}"


def _channel(address: str, identity: "Identity | None") -> "grpc.Channel":
    import grpc

    options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", 0)]
    if not identity:
        return grpc.insecure_channel(address, options)
    if name := identity.own_name():  # The service's certificate has this name too.
        options.append(("grpc.ssl_target_name_override", name))
    credentials = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.chain)
    return grpc.secure_channel(address, credentials, options)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if os.environ.get("BATON_NODE_RANK", "0") not in ("", "0"):
        return  # Only node 0 of a multi-node worker serves. The others exit when it does.
    match sys.argv[1:]:
        case [target] if target.startswith(("http://", "https://")):
            problem = check_http(target)
        case [target] if "/" not in target and target.rpartition(":")[2].isdigit():
            problem = check_grpc(target)
        case _:
            sys.exit(f"baton.probe: {_USAGE}")
    if problem is not None:
        sys.exit(" ".join(f"{target} is not healthy: {problem}".split()))


if __name__ == "__main__":
    main()
