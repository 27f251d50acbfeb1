"""The interface that a frontend routes through, and its implementation for an embedded router."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from baton.router.plan import RoutingPlan, RoutingRequest
from baton.router.router import Router
from baton.runtime.settings.router import RouterSettings
from baton.runtime.settings.sources import change_policy
from baton.runtime.timing import now_ms

log = logging.getLogger(__name__)


class Routing(Protocol):
    async def plan(self, request: RoutingRequest, commit: bool) -> RoutingPlan:
        """See `Router.plan`."""

    async def change_policy(self, changes: Mapping[str, Any]) -> RouterSettings:
        """Apply changes, and return the new policy. After a `RequestError`, nothing has changed."""


@dataclass(frozen=True, slots=True)
class EmbeddedRouting:
    router: Router
    subject: str = "the policy"  # How log lines refer to this policy.

    async def plan(self, request: RoutingRequest, commit: bool) -> RoutingPlan:
        return self.router.plan(request, now_ms(), commit)

    async def change_policy(self, changes: Mapping[str, Any]) -> RouterSettings:
        self.set_policy(change_policy(self.router.settings, changes))
        return self.router.settings

    def set_policy(self, policy: RouterSettings) -> None:
        changes = [f"{k} = {v}" for k, v in policy if v != getattr(self.router.settings, k)]
        if changes:
            self.router.configure(policy)
            log.info("%s has changed: %s", self.subject, ", ".join(changes))
