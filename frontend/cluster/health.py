"""The frontend's health: whether it can serve, and which of the services it uses are down."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.membership import Membership
from baton.runtime.drain import Drain

HealthStatus = Literal["healthy", "degraded", "draining", "unavailable"]


class Dependency(Protocol):
    @property
    def is_up(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Health:
    catalog: Catalog
    membership: Membership
    drain: Drain
    dependencies: Mapping[str, Dependency]  # Those that are configured, such as "nats".

    def parts(self) -> dict[str, bool]:
        """Whether each service is up. Serving continues, degraded, while any of them is down."""
        parts = {name: dependency.is_up for name, dependency in self.dependencies.items()}
        return parts | {"prefill": not self.membership.has_lost_prefill()}

    def missing(self) -> list[str]:
        return [name for name, is_up in self.parts().items() if not is_up]

    def describe(self) -> dict[str, Any]:
        """The fields that `/health` and `/admin/cluster` have in common."""
        versions = [
            {
                "model": model.names[0],
                "version": version.id,
                "weights": version.card.fingerprint.weights,
                "workers": len(version.workers),
                "ready": version.is_ready,
            }
            for model in self.catalog.models
            for version in model.versions
        ]
        return {"status": self.status(), "missing": self.missing(), "versions": versions}

    def status(self) -> HealthStatus:
        if self.drain.begun.is_set():
            return "draining"
        if not any(model.is_ready for model in self.catalog.models):
            return "unavailable"
        return "degraded" if self.missing() else "healthy"
