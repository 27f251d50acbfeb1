"""A health check for containers: `python -m baton.probe TARGET`.

TARGET is a frontend's URL, or the gRPC host:port of a worker or router. This runs every few
seconds, so it imports only what its target needs. It never goes through a proxy. It takes
TLS settings from the BATON_* variables, which a container shares with its service.
"""

import os
import sys
from contextlib import closing
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from http.client import HTTPConnection

    import grpc

TIMEOUT_S = 3.0
_USAGE = "give one target: http://HOST:PORT/health for a frontend, or HOST:PORT for gRPC"


def check_http(url: str) -> str | None:
    """What is wrong, if anything."""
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
    """What is wrong, if anything."""
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from baton.runtime.errors import SetupError

    try:
        with _channel(address) as channel:
            stub = HealthStub(channel)
            reply = stub.Check(HealthCheckRequest(), timeout=TIMEOUT_S)  # type: ignore[attr-defined]
    except grpc.RpcError as error:
        return error.details() or error.code().name
    except SetupError as error:
        return str(error)
    status = HealthCheckResponse.ServingStatus.Name(reply.status)
    return None if status == "SERVING" else f"it answers {status}"


def _channel(address: str) -> "grpc.Channel":
    import grpc

    options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", 0)]
    if any(name.startswith(("BATON_CLUSTER_", "BATON_CONFIG")) for name in os.environ):
        from baton.runtime.config import load_settings
        from baton.runtime.trust import Trust

        if own := Trust.of(load_settings("router", {}, os.environ)).identity:
            if name := own.own_name():  # The service has this same name, whatever the address.
                options.append(("grpc.ssl_target_name_override", name))
            credentials = grpc.ssl_channel_credentials(own.authority, own.key, own.chain)
            return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if os.environ.get("BATON_NODE_RANK", "0") not in ("", "0"):
        return  # A worker's other hosts serve nothing, and end when its first does.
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
