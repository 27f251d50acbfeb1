"""Checks the `OTEL_*` variables, if any are set, and that the collector accepts a TCP connection.

No span is sent, and no proxy is used.
"""

import os
import socket
from collections.abc import Mapping
from contextlib import nullcontext
from urllib.parse import urlsplit

from baton.cli.doctor.finding import Finding
from baton.cli.doctor.isolation import check_isolated
from baton.runtime.errors import SettingsError
from baton.runtime.host.network import join_address

_CONNECT_TIMEOUT_S = 3.0


def check_tracing() -> list[Finding]:
    if not any(name.startswith("OTEL_") for name in os.environ):
        return []
    remedy = "check the OTEL_* variables, and that Baton's libraries load"
    return check_isolated("tracing", _try_tracer, "the exporter failed", remedy)


def _try_tracer() -> Finding:
    from baton.wiring.connections import open_tracer

    try:
        with (opening := open_tracer("doctor")):
            if isinstance(opening, nullcontext):
                return Finding("note", "tracing", "the OTEL_* variables leave tracing off")
    except SettingsError as error:
        return Finding("failure", "tracing", str(error), "correct that variable, or unset it")
    remedy = "start the collector, or correct the OTEL_EXPORTER_* endpoint"
    try:
        address = collector_address(os.environ)
    except ValueError:  # Its message is not shown, because it could quote credentials.
        return Finding("warning", "tracing", "the collector's host or port is malformed", remedy)
    if address is None:
        return Finding("note", "tracing", "the collector has no single TCP address to check")
    where = join_address(*address)
    try:
        socket.create_connection(address, _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"nothing accepts a connection at {where} ({reason}), so spans would be lost"
        return Finding("warning", "tracing", message, remedy)
    return Finding("ok", "tracing", f"the collector at {where} accepts connections")


def collector_address(variables: Mapping[str, str]) -> tuple[str, int] | None:
    """Where spans would go. Returns None for gRPC targets such as a Unix socket."""

    def given(*names: str) -> str:
        return next(filter(None, (variables.get(f"OTEL_{name}", "").strip() for name in names)), "")

    url = given("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    if (given("TRACES_EXPORTER").lower() or ("otlp" if url else "zipkin")) == "zipkin":
        url = given("EXPORTER_ZIPKIN_ENDPOINT") or "http://localhost:9411"
    elif given("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") == "grpc":
        if url.startswith(("unix:", "unix-abstract:", "ipv4:", "ipv6:")):
            return None
        target = url.removeprefix("dns:").rstrip("/") or "localhost:4317"
        # Whatever the scheme, gRPC's own default port is 443.
        url = "https://" + target.rpartition("//")[2].lstrip("/")
    parts = urlsplit(url or "http://localhost:4318")
    if not parts.hostname:
        raise ValueError("no host")
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
