"""Opens the discovery back end, the event bus and the trace exporter that the settings name.

Each client library is imported only if it is used.
"""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

from baton.runtime.discovery.file import FileDiscovery
from baton.runtime.discovery.protocol import Discovery
from baton.runtime.errors import SettingsError
from baton.runtime.events.grpc_bus import GrpcEventBus
from baton.runtime.events.reports import EventBus
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.cluster import DiscoverySection
from baton.runtime.telemetry.tracing import Tracer


@asynccontextmanager
async def open_discovery(settings: DiscoverySection) -> AsyncIterator[Discovery]:
    if settings.chosen_backend == "file":
        yield FileDiscovery(settings.discovery_folder)
        return
    from baton.runtime.discovery.etcd import open_etcd

    async with open_etcd(settings) as discovery:
        yield discovery


@asynccontextmanager
async def open_bus(settings: DiscoverySection, trust: Trust) -> AsyncIterator[EventBus]:
    if not settings.nats_server:
        yield GrpcEventBus(trust)
        return
    from baton.runtime.events.fallback_bus import FallbackBus
    from baton.runtime.events.nats_bus import open_nats

    async with open_nats(settings.nats_server) as nats:
        yield FallbackBus(nats, GrpcEventBus(trust))


def open_tracer(command: str) -> AbstractContextManager[Tracer]:
    """Tracing is on only if the `OTEL_*` variables name an exporter or an endpoint."""
    given = {name: text.strip() for name, text in os.environ.items() if name.startswith("OTEL_")}
    if given.get("OTEL_EXPORTER_OTLP_ENDPOINT") or given.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        implied = "otlp"
    else:
        implied = "zipkin" if given.get("OTEL_EXPORTER_ZIPKIN_ENDPOINT") else "none"
    kind = given.get("OTEL_TRACES_EXPORTER", "").lower() or implied
    if kind == "none" or given.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return nullcontext(Tracer())
    if kind not in ("otlp", "zipkin"):
        raise SettingsError(f"OTEL_TRACES_EXPORTER is {kind!r}; it must be otlp, zipkin or none")
    from baton.runtime.telemetry.exporters import exporting

    return exporting(kind, f"baton-{command}")
