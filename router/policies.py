"""The modes: each picks one plan, given an estimate for every worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Protocol

from baton.router.cost_model import Estimate, aggregated, disaggregated, handoff
from baton.router.plan import Candidate
from baton.runtime.cards import WorkerId
from baton.runtime.settings.router import Disaggregation, RouterSettings


@dataclass(frozen=True, slots=True)
class Pools:
    """Each in random order, or every router would fill the same idle worker first."""

    decode: Sequence[Estimate]
    prefill: Sequence[Estimate]
    num_tokens: int
    now_ms: float

    def partners_of(self, decode: Estimate) -> list[Estimate]:
        """The prefill workers that could do something for it."""
        if decode.num_here == decode.num_whole:
            return []
        return [other for other in self.prefill if other.view.card.id in decode.view.partners]

    def plan(self, decode: Estimate, prefill: Estimate) -> Candidate:
        return disaggregated(decode, prefill, self.num_tokens, self.now_ms)


class Policy(Protocol):
    def choose(self, pools: Pools, commit: bool) -> tuple[Candidate, list[Candidate]]:
        """The choice, and all that it was compared with. Without `commit`, it leaves no mark."""


@dataclass(frozen=True, slots=True)
class Latency:
    """The whole plan with the least time to first token plus delay to others."""

    disaggregation: Disaggregation

    def choose(self, pools: Pools, commit: bool) -> tuple[Candidate, list[Candidate]]:
        # A prefill worker's own share of the cost is the same whoever decodes. So each decode
        # worker is tried with its best partner only, and then the best of them with every one.
        ranked = sorted(pools.prefill, key=lambda prefill: prefill.ready_ms + prefill.delay_ms)
        candidates, pairs = [], []
        for decode in pools.decode:
            prefill = _first_partner(decode, ranked)
            if prefill:
                pairs.append(
                    (sum(handoff(decode, prefill, pools.num_tokens, pools.now_ms)), decode)
                )
            if not prefill or self.disaggregation != "always":
                candidates.append(aggregated(decode))
        if pairs:
            _, decode = min(pairs, key=lambda pair: pair[0])
            candidates += [pools.plan(decode, prefill) for prefill in pools.partners_of(decode)]
        return min(candidates, key=_cost), candidates


@dataclass(frozen=True, slots=True)
class ByScore:
    """The decode worker with the lowest score, and then the prefill worker with the lowest."""

    score: Callable[[Estimate], float]
    disaggregation: Disaggregation
    on_chosen: Callable[[WorkerId], None] = lambda _: None

    def choose(self, pools: Pools, commit: bool) -> tuple[Candidate, list[Candidate]]:
        local = [aggregated(each)._replace(cost=self.score(each)) for each in pools.decode]
        chosen = min(local, key=_cost)
        decode = pools.decode[local.index(chosen)]
        partners = pools.partners_of(decode)
        remote = [pools.plan(decode, each)._replace(cost=self.score(each)) for each in partners]
        if remote:
            best = min(remote, key=_cost)
            pays = best.ttft_ms + best.delay_ms < chosen.ttft_ms + chosen.delay_ms
            chosen = best if pays or self.disaggregation == "always" else chosen
        for worker in filter(None, [chosen.decode, chosen.prefill] * commit):
            self.on_chosen(worker)
        return chosen, local + remote


@dataclass(slots=True)
class _Turns:
    """Round-robin as "waited longest", so that workers may come, go and sit a turn out."""

    last: dict[WorkerId, int] = field(default_factory=dict)
    numbers: "count[int]" = field(default_factory=count)

    def score(self, estimate: Estimate) -> float:
        return self.last.get(estimate.view.card.id, -1)

    def take(self, worker: WorkerId) -> None:
        self.last[worker] = next(self.numbers)


def make_policy(settings: RouterSettings, random: Random) -> Policy:
    def blocks(estimate: Estimate) -> float:
        view = estimate.view
        to_compute = view.queued_tokens + estimate.num_whole - estimate.num_cached
        tokens = settings.kv_overlap_score_weight * to_compute + view.stream_tokens
        return tokens / view.card.model.fingerprint.block_size

    match settings.mode:
        case "latency":
            return Latency(settings.disaggregation)
        case "kv":
            return ByScore(blocks, settings.disaggregation)
        case "least-loaded":
            return ByScore(lambda estimate: estimate.view.requests, settings.disaggregation)
        case "random":
            return ByScore(lambda _: random.random(), settings.disaggregation)
        case "round-robin":
            turns = _Turns()
            return ByScore(turns.score, settings.disaggregation, turns.take)


def _first_partner(decode: Estimate, ranked: Sequence[Estimate]) -> Estimate | None:
    if decode.num_here < decode.num_whole:
        for prefill in ranked:
            if prefill.view.card.id in decode.view.partners:
                return prefill
    return None


def _cost(candidate: Candidate) -> float:
    return candidate.cost
