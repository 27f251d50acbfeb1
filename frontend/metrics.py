"""The frontend's Prometheus metrics. Labels come from workers' cards, never from clients."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.frontend.history import Record
from baton.frontend.membership import Membership

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, membership: Membership) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_Workers(membership))
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ("model", *labels), "baton", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["model"], "baton", registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that have ended.", "outcome")
        self._tokens = counter("tokens", "Tokens of requests that have ended.", "kind")
        self._fallbacks = counter("prefill_fallbacks", "Prompts that a prefill worker let down.")
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival.")
        self._duration = histogram("request_duration_seconds", "From arrival to the last token.")

    def observe(self, record: Record) -> None:
        """Count a request that has ended."""
        self._requests.labels(record.model, record.outcome).inc()
        self._fallbacks.labels(record.model).inc(record.prompt.fallback is not None)
        for kind, count in record.tokens.items():
            self._tokens.labels(record.model, kind).inc(count)
        for histogram, ms in (
            (self._first_token, record.first_token_ms),
            (self._duration, record.total_ms),
        ):
            if ms is not None:
                histogram.labels(record.model).observe(ms / 1000)


class _Workers(Collector):
    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["model", "worker", "role", "state"]
        requests = GaugeMetricFamily("baton_worker_requests", "Requests in hand.", labels=labels)
        blocks = GaugeMetricFamily("baton_worker_blocks", "KV blocks of the pool.", labels=labels)
        for member in self._membership.members.values():
            card, load = member.card, member.load
            for family, state, value in (
                (requests, "running", load.running),
                (requests, "waiting", load.waiting),
                (blocks, "free", load.free_blocks),
                (blocks, "cached", load.cached_blocks),
                (blocks, "in_use", load.used_blocks),
            ):
                if member.state == "ready":
                    family.add_metric([card.model.names[0], card.id, card.role, state], value)
        yield from (requests, blocks)
