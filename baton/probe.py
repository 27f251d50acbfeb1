"""A health check for containers: `python -m baton.probe TARGET`.

TARGET is a frontend's URL, or the gRPC host:port of a worker or router. TLS settings come from the
BATON_* variables, which a container shares with its service, or else from this user's local secret.
The probe never uses a proxy. It runs every few seconds, so it imports only what its target needs.
"""

import os
import sys
from contextlib import closing
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from baton.runtime.rpc.certificates import Identity

TIMEOUT_S = 3.0
_USAGE = "give one target: http://HOST:PORT/health for a frontend, or HOST:PORT for gRPC"


def check_http(url: str) -> str | None:
    """Returns what is wrong, or None if the service is healthy."""
    import ssl
    from http.client import HTTPConnection, HTTPException, HTTPSConnection

    try:
        parts = urlsplit(url)
        connection = HTTPConnection(parts.netloc, timeout=TIMEOUT_S)
        if parts.scheme == "https" or os.environ.get("BATON_SSL_CERTFILE"):
            # The certificate is for the public name and not for this address. No secret is sent.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = HTTPSConnection(parts.netloc, timeout=TIMEOUT_S, context=context)
        with closing(connection):
            connection.request("GET", parts.path or "/health")
            response = connection.getresponse()
    except (OSError, ValueError, HTTPException) as error:
        return str(error)
    return None if response.status == 200 else f"it answers {response.status} {response.reason}"


def check_grpc(address: str) -> str | None:
    """Uses the service's own credentials, provided that it has the same variables and user."""
    from baton.runtime.errors import SetupError
    from baton.runtime.host.local_secret import existing_local_secret
    from baton.runtime.rpc.trust import Trust
    from baton.runtime.settings.commands import ServiceSettings
    from baton.runtime.settings.sources import load_settings

    try:
        has_settings = any(v.startswith(("BATON_CLUSTER_", "BATON_CONFIG")) for v in os.environ)
        trust = has_settings and Trust.given_in(load_settings(ServiceSettings, {}, os.environ))
        if not trust:
            trust = Trust.local(secret) if (secret := existing_local_secret()) else Trust()
    except SetupError as error:
        return str(error)
    problem = _call_health(address, trust.identity)
    if trust.is_local and "WRONG_VERSION_NUMBER" in (problem or ""):
        return _call_health(address, None)  # The service has --cluster-trust insecure as a flag.
    return problem


def _call_health(address: str, identity: "Identity | None") -> str | None:
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", 0)]
    if identity:
        if name := identity.own_name():  # The service's certificate has this name too.
            options.append(("grpc.ssl_target_name_override", name))
        credentials = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.chain)
        channel = grpc.secure_channel(address, credentials, options)
    else:
        channel = grpc.insecure_channel(address, options)
    try:
        with channel:
            reply = HealthStub(channel).Check(HealthCheckRequest(), timeout=TIMEOUT_S)  # type: ignore[attr-defined]
    except grpc.RpcError as error:
        return error.details() or error.code().name
    status = HealthCheckResponse.ServingStatus.Name(reply.status)
    return None if status == "SERVING" else f"it answers {status}"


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
