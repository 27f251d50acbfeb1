"""The router's core: it tracks workers' caches and load, and plans where each request runs.

It does no I/O and reads no clock. Callers pass in workers, reports and the time, so that tests and
`baton replay` can drive it directly.
"""

from collections import defaultdict
from random import Random

from baton.router.admission import AdmissionControl
from baton.router.cost_model import CostModel, Estimate
from baton.router.index import ApproximateCache, KvIndex
from baton.router.plan import RoutingPlan, RoutingRequest
from baton.router.policies import PoolEstimates, make_policy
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
        self._pool_index = KvIndex()
        self._tier_indexes: defaultdict[str, KvIndex] = defaultdict(KvIndex)
        self._approximate_caches: dict[WorkerId, ApproximateCache] = {}
        self._admission = AdmissionControl(self.views)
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
            self._approximate_caches[card.id] = ApproximateCache(card.num_blocks)
        self.apply(card.id, snapshot, now_ms)

    def remove(self, worker: WorkerId) -> None:
        self._forget_cache(worker)
        self._approximate_caches.pop(worker, None)
        for partner in self.views.pop(worker).partners:
            self.views[partner].partners.remove(worker)

    def apply(self, worker: WorkerId, report: Report, now_ms: float) -> None:
        """Apply a worker's report. One from an unknown worker, such as a dead one, is ignored."""
        if worker not in self.views:
            return
        self.views[worker].apply(report, now_ms)
        if worker in self._approximate_caches:
            return
        if report.is_snapshot:
            self._forget_cache(worker)
        self._pool_index.update(worker, report.stored, report.removed)
        for tier in report.tiers:
            self._tier_indexes[tier.name].update(worker, tier.stored, tier.removed)

    def plan(self, request: RoutingRequest, now_ms: float, commit: bool = True) -> RoutingPlan:
        """Choose the workers for a request.

        With `commit`, the request counts toward their load until their own reports include it.

        Raises:
            Unavailable: No decode worker can take the request.
            Overloaded: Admission control applies, and no plan would serve the request in time.
        """
        pools = self._estimate(request, now_ms)
        if not pools.decode:
            raise Unavailable("no decode worker is ready for this request")
        chosen, candidates = self._policy.choose(pools, commit)
        if request.may_be_refused:
            chosen = self._admission.admit(self.settings, request, chosen, candidates, now_ms)
        yield_ms = self.settings.ageing * chosen.compute_ms * self.settings.sorts_queues
        plan = RoutingPlan(chosen, yield_ms, candidates)
        if commit:
            self._track(request, plan, now_ms)
        return plan

    def _estimate(self, request: RoutingRequest, now_ms: float) -> PoolEstimates:
        views = [self.views[worker] for worker in request.workers if worker in self.views]
        # A random rotation makes ties fall on different workers.
        offset = self._random.randrange(len(views) or 1)
        rotated = views[offset:] + views[:offset]
        eligible = [view for view in rotated if request.num_tokens < view.max_model_len]
        estimates: dict[Role, list[Estimate]] = {"decode": [], "prefill": []}
        for fingerprint, block_hashes in request.block_hashes.items():
            digest, overlaps = fingerprint.digest(), self._pool_index.overlaps(block_hashes)
            compatible = [view for view in eligible if view.fingerprint == digest]
            model = CostModel(
                self.settings,
                request,
                block_hashes,
                fingerprint.block_size,
                {view.card.id: overlaps.get(view.card.id, 0) for view in compatible},
                {tier: index.overlaps(block_hashes) for tier, index in self._tier_indexes.items()},
                now_ms,
            )
            for role, found in estimates.items():
                pool = [view for view in compatible if request.workers[view.card.id] == role]
                found += map(model.estimate, model.shortlist(pool))
        prefill = [] if self.settings.disaggregation == "never" else estimates["prefill"]
        return PoolEstimates(estimates["decode"], prefill, request.num_tokens, now_ms)

    def _track(self, request: RoutingRequest, plan: RoutingPlan, now_ms: float) -> None:
        chosen, pending = plan.chosen, None
        for worker in filter(None, [chosen.prefill, chosen.decode]):
            view, computes = self.views[worker], worker == (chosen.prefill or chosen.decode)
            block_hashes = request.block_hashes[view.card.model.fingerprint]
            pending = InFlightPrefill(
                block_hashes,
                routed_ms=now_ms,
                due_ms=now_ms + request.priority * PRIORITY_MS + plan.yield_ms,
                work_ms=chosen.compute_ms * computes,
                num_tokens=(request.num_tokens - chosen.cached_tokens) * computes,
                stream_tokens=request.num_tokens * (worker == chosen.decode),
                kv_arrival_ms=None if computes else now_ms + chosen.ttft_ms,
                at_prefill=pending,
            )
            view.track(request.request_id, pending)
            if cache := self._approximate_caches.get(worker):
                self._pool_index.update(worker, block_hashes, removed=cache.add(block_hashes))

    def _forget_cache(self, worker: WorkerId) -> None:
        for index in self._pool_index, *self._tier_indexes.values():
            index.forget(worker)
