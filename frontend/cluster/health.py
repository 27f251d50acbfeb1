"""Whether this frontend can serve, and what it is doing without."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.membership import Membership
from baton.runtime.drain import Drain

Verdict = Literal["healthy", "degraded", "draining", "unavailable"]


class Dependency(Protocol):
    @property
    def is_up(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Health:
    catalog: Catalog
    membership: Membership
    drain: Drain
    dependencies: Mapping[str, Dependency]  # Those that it was told to use, by name.

    def parts(self) -> dict[str, bool]:
        """Each thing that serving can go on without, and whether it is up."""
        parts = {name: dependency.is_up for name, dependency in self.dependencies.items()}
        return parts | {"prefill": not self.membership.has_lost_prefill()}

    def missing(self) -> list[str]:
        return [name for name, is_up in self.parts().items() if not is_up]

    def describe(self) -> dict[str, Any]:
        """What `/health` and `/admin/cluster` both begin with."""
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
        return {"status": self.verdict(), "missing": self.missing(), "versions": versions}

    def verdict(self) -> Verdict:
        if self.drain.begun.is_set():
            return "draining"
        if not any(model.is_ready for model in self.catalog.models):
            return "unavailable"
        return "degraded" if self.missing() else "healthy"
