"""Settings of the KV cache outside the engine: transfers, offload tiers and cache events."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from baton.runtime.settings.section import Section
from baton.runtime.settings.values import FROM_JSON, Count, Text, UserPath


class TransferSection(Section):
    title = "KV transfer"

    kv_transport: Literal["auto", "ucx", "tcp"] = "auto"
    """How KV blocks move between workers. auto uses UCX over shared memory or RDMA, and otherwise
    authenticated TCP. ucx also allows UCX's own TCP, which is not authenticated."""
    prefill_queue_timeout: Annotated[float, Field(gt=0)] = 30.0
    """Seconds that a prompt may wait in a prefill worker's queue before the decode worker computes
    it instead."""


class TierSection(Section):
    title = "KV tiers"

    host_cache_size: Annotated[ByteSize, Field(ge=0)] = ByteSize(0)
    """Host memory for each worker to offload KV blocks to, such as 8GB. 0 turns this tier off."""
    disk_cache_dir: UserPath | None = None
    """A folder to offload KV blocks to, where they survive restarts. Default: no disk tier."""
    disk_cache_size: Annotated[ByteSize, Field(ge=0)] = ByteSize(10**10)
    """The most that each worker stores in --disk-cache-dir, such as 50GB."""


class KvEventsConfig(Section):
    """The JSON of vLLM's flag of this name. Only the vLLM adapter reads past the first field."""

    enable_kv_cache_events: bool = True
    publisher: Literal["zmq"] = "zmq"
    endpoint: Text | None = None
    replay_endpoint: Text | None = None
    topic: str = ""
    buffer_steps: Count = 10_000
    hwm: Count = 100_000
    max_queue_size: Count = 100_000


class KvEventsSection(Section):
    title = "KV events"

    kv_events_config: Annotated[KvEventsConfig, FROM_JSON] = KvEventsConfig()
    """JSON, as in vLLM. With `enable_kv_cache_events` false, workers do not report their caches,
    and routers estimate them from their own routing decisions."""
