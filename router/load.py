"""The work that this router has sent to each worker and not yet seen finish.

Workers' own reports lag by a step or more, which would send a whole burst to one of them.
"""

from dataclasses import dataclass

from baton.router.plan import Plan


@dataclass(slots=True)
class Booked:
    requests: int = 0
    queued_blocks: int = 0
    active_blocks: int = 0

    def add(self, other: "Booked", times: int = 1) -> None:
        self.requests += times * other.requests
        self.queued_blocks += times * other.queued_blocks
        self.active_blocks += times * other.active_blocks


class Booking:
    """One request's share of its workers' load, from the plan until `close`."""

    def __init__(self, plan: Plan, decode: Booked, prefill: Booked | None) -> None:
        num_blocks = plan.decode.cached_blocks + plan.decode.uncached_blocks + 1
        self._shares = [(decode, Booked(requests=1, active_blocks=num_blocks))]
        if plan.prefill and prefill:
            self._shares.append((prefill, Booked(1, queued_blocks=plan.prefill.uncached_blocks)))
        else:
            self._shares.append((decode, Booked(0, queued_blocks=plan.decode.uncached_blocks)))
        for total, share in self._shares:
            total.add(share)

    def prefilled(self) -> None:
        """The first token has come. Harmless when repeated, like `close`."""
        self._keep(1)

    def close(self) -> None:
        self._keep(0)

    def _keep(self, num_shares: int) -> None:
        while len(self._shares) > num_shares:
            total, share = self._shares.pop()
            total.add(share, times=-1)
