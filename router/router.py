"""The router's core: it tracks workers' caches and load, and plans where each request runs.

It does no I/O and reads no clock. Callers pass in workers, reports and the time, so that tests and
`baton replay` can drive it directly.
"""

from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from random import Random
from weakref import WeakValueDictionary

from baton.router.admission import AdmissionControl
from baton.router.cost_model import CostModel, Estimate, Overlaps
from baton.router.index import ApproximateCache, KvIndex, Matches, SamplingRule, overlap_of
from baton.router.plan import MAX_ROSTERS, RoutingPlan, RoutingRequest
from baton.router.policies import PoolEstimates, make_policy
from baton.router.pools import PairingGroups, Pool, RosterPools
from baton.router.shortlist import MAX_UNCUT, Prompt, Shortlists
from baton.router.worker_view import InFlightPrefill, ModelHistory, WorkerView
from baton.runtime.blocks import BlockHash
from baton.runtime.cards import Fingerprint, Role, WorkerCard, WorkerId
from baton.runtime.errors import Unavailable
from baton.runtime.events.reports import Report, TierReport
from baton.runtime.requests import PRIORITY_MS
from baton.runtime.resume_points import CHECKPOINT_INTERVAL, ResumeRule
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
        self._workers_by_rule: dict[ResumeRule, int] = {}  # Masks, if blocks are not enough.
        self._sampling = SamplingRule()
        self._free_slots: list[int] = []
        self._pairing, self._shortlists = PairingGroups(), Shortlists()
        self._rosters: dict[bytes, RosterPools] = {}  # By digest.
        self._histories = WeakValueDictionary[str, ModelHistory]()  # By model.
        self._admission = AdmissionControl(self.views)
        self.configure(settings)

    def configure(self, settings: RouterSettings) -> None:
        self.settings = settings
        self._policy = make_policy(settings, self._random)

    def add(self, card: WorkerCard, snapshot: Report, now_ms: float) -> None:
        if card.id in self.views:
            self.remove(card.id)
        slot = heappop(self._free_slots) if self._free_slots else len(self.views)
        history = self._histories.setdefault(card.model.names[0], ModelHistory())
        view = WorkerView(card, slot, self._pairing.add(card), history, snapshot, now_ms)
        self.views[card.id] = view
        self._shortlists.add(view)
        self._rosters.clear()
        if not (rule := view.resume_rule).needs_only_blocks:
            self._workers_by_rule[rule] = self._workers_by_rule.get(rule, 0) | 1 << slot
        if not (card.sends_kv_events and self._trusts_events):
            self._approximate_caches[card.id] = ApproximateCache(card.num_blocks)
        self.apply(card.id, snapshot, now_ms)

    def remove(self, worker: WorkerId) -> None:
        view = self.views.pop(worker)
        self._forget_cache(view)
        self._approximate_caches.pop(worker, None)
        if others := self._workers_by_rule.pop(view.resume_rule, 0) & ~(1 << view.slot):
            self._workers_by_rule[view.resume_rule] = others
        self._pairing.remove(view.card)
        self._shortlists.update(view, finished=list(view.in_flight.values()))
        self._rosters.clear()
        heappush(self._free_slots, view.slot)

    def apply(self, worker: WorkerId, report: Report, now_ms: float) -> None:
        """Apply a worker's report. One from an unknown worker, such as a dead one, is ignored."""
        if not (view := self.views.get(worker)):
            return
        self._shortlists.update(view, finished=view.apply(report, now_ms))
        if worker in self._approximate_caches:
            return
        if report.is_snapshot:
            self._forget_cache(view)
        self._index(self._pool_index, view, report, now_ms)
        for tier in report.tiers:
            self._index(self._tier_indexes[tier.name], view, tier, now_ms)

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
        history = self.views[chosen.decode].history
        plan = RoutingPlan(chosen, yield_ms, candidates, history.reply_tokens(self.settings))
        if commit:
            history.note_gap(sum(each.view.gap_ms for each in pools.decode) / len(pools.decode))
            self._commit(request, plan, now_ms)
        return plan

    def track(self, view: WorkerView, request_id: str, pending: InFlightPrefill) -> None:
        """Count a request toward a worker's load, as a plan does."""
        replaced = view.in_flight.get(request_id)
        view.track(request_id, pending)
        self._shortlists.track(view, pending)
        self._shortlists.update(view, finished=[replaced] if replaced else ())

    def _index(
        self, index: KvIndex, view: WorkerView, changes: Report | TierReport, now_ms: float
    ) -> None:
        stored, removed = changes.stored, changes.removed
        if not (stored or removed):
            return
        is_sampled = self._sampling.applies(len(stored), len(self.views), now_ms)
        # A report does not tell blocks from the parts of resume points, none of which may be lost.
        if is_sampled and view.resume_rule.needs_only_blocks:
            index.update_sampled(view.slot, stored, removed, view.card.model.fingerprint.block_size)
        else:
            index.update(view.slot, stored, removed)

    def _estimate(self, request: RoutingRequest, now_ms: float) -> PoolEstimates:
        roster = self._pools_of(request)
        positions = roster.positions
        # A random rotation makes ties fall on different workers.
        offset = self._random.randrange(len(positions) or 1)
        estimates: dict[Role, list[Estimate]] = {"decode": [], "prefill": []}
        for fingerprint in request.block_hashes:
            blocks, prompt = self._look_up(request, fingerprint)
            digest = fingerprint.digest()
            shortlisted: set[WorkerView] = set()
            holders: set[WorkerView] = set()
            for pool in roster.pools:
                if pool.fingerprint == digest:
                    best, holding = self._shortlist(roster, pool, prompt, offset, now_ms)
                    shortlisted.update(best)
                    holders.update(holding)
            views = sorted(
                shortlisted | holders, key=lambda v: (positions[v] - offset) % len(positions)
            )
            in_pools = _by_worker(prompt.in_pools, views)
            model = CostModel(
                self.settings,
                request,
                prompt.hashes,
                prompt.block_size,
                in_pools if blocks is prompt.in_pools else _by_worker(blocks, views),
                in_pools,
                {tier: _by_worker(matches, views) for tier, matches in prompt.in_tiers.items()},
                now_ms,
            )
            if self._workers_by_rule:
                computing = self._shortlists.computing(prompt.hashes)
                model.find_coming_prefix(
                    views + [v for v in computing if v in positions and v.fits(request.num_tokens)]
                )
            for view in filter(shortlisted.__contains__, views):
                estimates[request.workers[view.card.id]].append(model.estimate(view))
        prefill = [] if self.settings.disaggregation == "never" else estimates["prefill"]
        return PoolEstimates(estimates["decode"], prefill, request.num_tokens, now_ms)

    def _pools_of(self, request: RoutingRequest) -> RosterPools:
        roster = request.roster
        if roster.digest not in self._rosters:
            if len(self._rosters) == MAX_ROSTERS:
                self._rosters.clear()
            self._rosters[roster.digest] = RosterPools(roster, self.views)
        return self._rosters[roster.digest]

    def _look_up(self, request: RoutingRequest, fingerprint: Fingerprint) -> tuple[Matches, Prompt]:
        """Who has which of the prompt's blocks, and how far each could resume."""
        size = fingerprint.block_size
        hashes = request.block_hashes[fingerprint][: (request.num_tokens - 1) // size]
        blocks = self._pool_index.matches(hashes, size)
        in_tiers = {
            tier: self._resumable(index, hashes, index.matches(hashes, size))
            for tier, index in self._tier_indexes.items()
        }
        in_pools = self._resumable(self._pool_index, hashes, blocks)
        return blocks, Prompt(request.num_tokens, hashes, size, in_pools, in_tiers)

    def _resumable(self, index: KvIndex, hashes: Sequence[BlockHash], blocks: Matches) -> Matches:
        """Cut each worker's cached blocks back to its last resume point."""
        for rule, workers in self._workers_by_rule.items():
            own = {count: mask & workers for count, mask in blocks.items() if mask & workers}
            blocks = {count: mask & ~workers for count, mask in blocks.items() if mask & ~workers}
            for point, mask in index.resume_points(hashes, own, rule).items():
                blocks[point] = blocks.get(point, 0) | mask
        return blocks

    def _shortlist(
        self, roster: RosterPools, pool: Pool, prompt: Prompt, offset: int, now_ms: float
    ) -> tuple[list[WorkerView], list[WorkerView]]:
        """See `Shortlists.of`."""
        views = pool.views
        if len(views) > MAX_UNCUT:
            if self.settings.mode != "random":
                return self._shortlists.of(pool, prompt, self.settings, offset, now_ms)
            # Samples of several pools with one role would favour the workers of the smaller.
            is_alone = sum(other.role == pool.role for other in roster.pools) == 1
            if is_alone and prompt.num_tokens < pool.shortest_context:
                views = self._random.sample(views, MAX_UNCUT)
        return [view for view in views if view.fits(prompt.num_tokens)], []

    def _commit(self, request: RoutingRequest, plan: RoutingPlan, now_ms: float) -> None:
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
                planned_tokens=request.num_output(plan.reply_tokens) * (worker == chosen.decode),
                is_bulk=request.share.is_bulk,
                at_prefill=pending,
            )
            if not view.resume_rule.needs_only_blocks:
                self._expect_points(view, pending, request, chosen.cached_tokens)
                pending.done_ms = now_ms + chosen.ttft_ms
                pending.receiver = chosen.decode if worker == chosen.prefill else None
            self.track(view, request.request_id, pending)
            if cache := self._approximate_caches.get(worker):
                sizes = view.entries_of(pending)
                self._pool_index.update(view.slot, list(sizes), removed=cache.add(sizes))

    def _expect_points(
        self, view: WorkerView, pending: InFlightPrefill, request: RoutingRequest, num_cached: int
    ) -> None:
        """Note the resume points that the worker's scheduler will keep for this prompt."""
        size = view.card.model.fingerprint.block_size
        last = (request.num_tokens - 1) // size
        # A worker that fetches gains one point, and none of those before it.
        first = pending.passed_point = num_cached // size if pending.kv_arrival_ms is None else last
        matched = overlap_of(self._pool_index.matches(pending.block_hashes, size), view.slot)
        tokens = *request.fork_points, *range(0, request.num_tokens, CHECKPOINT_INTERVAL)
        points = {first, matched, last, *(count // size for count in tokens)}
        pending.saved_points = sorted(point for point in points if first <= point <= last)

    def _forget_cache(self, view: WorkerView) -> None:
        for index in self._pool_index, *self._tier_indexes.values():
            index.forget(view.slot)


def _by_worker(matches: Matches, views: Sequence[WorkerView]) -> Overlaps:
    return {view.card.id: overlap_of(matches, view.slot) for view in views}
