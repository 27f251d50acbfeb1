"""The frontend's health: whether it can serve, and which of the services it uses are down."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.membership import Membership
from baton.runtime.drain import Drain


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

    def describe(self) -> dict[str, Any]:
        """The fields that `/health` and `/admin/cluster` have in common."""
        missing = [name for name, is_up in self.parts().items() if not is_up]
        status = "degraded" if missing else "healthy"
        if self.drain.begun.is_set():
            status = "draining"
        elif not any(model.is_ready for model in self.catalog.models):
            status = "unavailable"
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
        return {"status": status, "missing": missing, "versions": versions}
