"""The router. No I/O and no clock: it is told of workers, reports and the time, and gives plans."""

from collections import defaultdict
from random import Random

from baton.router.admission import Admission
from baton.router.approximate_cache import ApproximateCache
from baton.router.cost_model import CostModel, Estimate
from baton.router.index import KvIndex
from baton.router.plan import RoutingPlan, RoutingRequest
from baton.router.policies import Pools, make_policy
from baton.router.worker_view import InFlightPrefill, WorkerView
from baton.runtime.cards import Role, WorkerCard, WorkerId
from baton.runtime.errors import Unavailable
from baton.runtime.events.reports import Report
from baton.runtime.requests import PRIORITY_MS
from baton.runtime.settings.router import RouterSettings


class Router:
    def __init__(
        self, settings: RouterSettings, random: Random | None = None, trusts_events: bool = True
    ) -> None:
        self.views: dict[WorkerId, WorkerView] = {}
        self._random, self._trusts_events = random or Random(), trusts_events
        self._pools = KvIndex()
        self._tiers: defaultdict[str, KvIndex] = defaultdict(KvIndex)
        self._guesses: dict[WorkerId, ApproximateCache] = {}
        self._admission = Admission(self.views)
        self.configure(settings)

    def configure(self, settings: RouterSettings) -> None:
        self.settings = settings
        self._policy = make_policy(settings, self._random)

    def add(self, card: WorkerCard, snapshot: Report, now_ms: float) -> None:
        added = WorkerView(card, snapshot, now_ms)
        for other in self.views.values():
            if not card.obstacles_to_pairing(other.card):
                added.partners.add(other.card.id)
                other.partners.add(card.id)
        self.views[card.id] = added
        if not (card.sends_kv_events and self._trusts_events):
            self._guesses[card.id] = ApproximateCache(card.num_blocks)
        self.apply(card.id, snapshot, now_ms)

    def remove(self, worker: WorkerId) -> None:
        self._forget_cache(worker)
        self._guesses.pop(worker, None)
        for partner in self.views.pop(worker).partners:
            self.views[partner].partners.remove(worker)

    def apply(self, worker: WorkerId, report: Report, now_ms: float) -> None:
        """A report from a worker that is not here, such as one that has restarted, is ignored."""
        if worker not in self.views:
            return
        self.views[worker].apply(report, now_ms)
        if worker in self._guesses:
            return
        if report.is_snapshot:
            self._forget_cache(worker)
        self._pools.update(worker, report.stored, report.removed)
        for tier in report.tiers:
            self._tiers[tier.name].update(worker, tier.stored, tier.removed)

    def plan(self, prompt: RoutingRequest, now_ms: float, commit: bool = True) -> RoutingPlan:
        """With `commit`, later plans count this one until its workers report it themselves.

        Raises:
            Unavailable: No decode worker can take the prompt.
            Overloaded: The prompt may be refused, and no plan would serve it in time.
        """
        decode, prefill = self._estimate(prompt, now_ms)
        if not decode:
            raise Unavailable("no decode worker is ready for this request")
        if self.settings.disaggregation == "never":
            prefill = []
        pools = Pools(decode, prefill, prompt.num_tokens, now_ms)
        chosen, candidates = self._policy.choose(pools, commit)
        if prompt.may_be_refused:
            chosen = self._admission.admit(self.settings, prompt, chosen, candidates, now_ms)
        yield_ms = self.settings.ageing * chosen.compute_ms * self.settings.sorts_queues
        plan = RoutingPlan(chosen, yield_ms, candidates)
        if commit:
            self._book(prompt, plan, now_ms)
        return plan

    def _estimate(
        self, prompt: RoutingRequest, now_ms: float
    ) -> tuple[list[Estimate], list[Estimate]]:
        """The decode workers' estimates, and the prefill workers'."""
        views = [self.views[worker] for worker in prompt.workers if worker in self.views]
        turn = self._random.randrange(len(views) or 1)
        able = [v for v in views[turn:] + views[:turn] if prompt.num_tokens < v.max_model_len]
        estimates: dict[Role, list[Estimate]] = {"decode": [], "prefill": []}
        for fingerprint, names in prompt.names.items():
            digest, held = fingerprint.digest(), self._pools.overlaps(names)
            alike = [view for view in able if view.fingerprint == digest]
            model = CostModel(
                self.settings,
                prompt,
                names,
                fingerprint.block_size,
                {view.card.id: held.get(view.card.id, 0) for view in alike},
                {tier: index.overlaps(names) for tier, index in self._tiers.items()},
                now_ms,
            )
            for role, found in estimates.items():
                pool = [view for view in alike if prompt.workers[view.card.id] == role]
                found += map(model.estimate, model.shortlist(pool))
        return estimates["decode"], estimates["prefill"]

    def _book(self, prompt: RoutingRequest, plan: RoutingPlan, now_ms: float) -> None:
        chosen, booking = plan.chosen, None
        for worker in filter(None, [chosen.prefill, chosen.decode]):
            view, computes = self.views[worker], worker == (chosen.prefill or chosen.decode)
            names = prompt.names[view.card.model.fingerprint]
            booking = InFlightPrefill(
                names,
                booked_ms=now_ms,
                due_ms=now_ms + prompt.priority * PRIORITY_MS + plan.yield_ms,
                work_ms=chosen.compute_ms * computes,
                num_tokens=(prompt.num_tokens - chosen.cached_tokens) * computes,
                stream_tokens=prompt.num_tokens * (worker == chosen.decode),
                lands_ms=None if computes else now_ms + chosen.ttft_ms,
                at_prefill=booking,
            )
            view.track(prompt.request_id, booking)
            if guess := self._guesses.get(worker):
                self._pools.update(worker, names, removed=guess.add(names))

    def _forget_cache(self, worker: WorkerId) -> None:
        for index in self._pools, *self._tiers.values():
            index.forget(worker)
