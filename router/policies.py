"""The ways of choosing one worker of a pool, and of deciding whether to disaggregate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Protocol

from baton.router.plan import Candidate
from baton.runtime.cards import WorkerId
from baton.runtime.settings import Disaggregation, RouterSettings


class Policy(Protocol):
    def choose(self, candidates: Sequence[Candidate]) -> Candidate: ...


@dataclass(frozen=True, slots=True)
class Cheapest:
    cost: Callable[[Candidate], float]
    random: Random

    def choose(self, candidates: Sequence[Candidate]) -> Candidate:
        # Ties are drawn by lot, or every frontend would fill the same idle worker first.
        return min(candidates, key=lambda candidate: (self.cost(candidate), self.random.random()))


class RoundRobin:
    """The one that has waited longest, so that workers may come, go and sit a turn out."""

    def __init__(self) -> None:
        self._turns = count()
        self._last_turn: dict[WorkerId, int] = {}

    def choose(self, candidates: Sequence[Candidate]) -> Candidate:
        chosen = min(candidates, key=lambda candidate: self._last_turn.get(candidate.worker, -1))
        self._last_turn[chosen.worker] = next(self._turns)
        return chosen


def make_policy(settings: RouterSettings, random: Random) -> Policy:
    def blocks(candidate: Candidate) -> float:
        to_compute = candidate.queued_blocks + candidate.uncached_blocks
        return settings.kv_overlap_score_weight * to_compute + candidate.active_blocks

    match settings.mode:
        case "kv":
            return Cheapest(blocks, random)
        case "least-loaded":
            return Cheapest(lambda candidate: candidate.requests, random)
        case "random":
            return Cheapest(lambda _: 0, random)
        case "round-robin":
            return RoundRobin()


def disaggregates(rule: Disaggregation, decode: Candidate, prefill: Candidate) -> bool:
    if rule != "auto":
        return rule == "always"
    # A block computed on the decode worker also holds up each of its other requests.
    there = prefill.queued_blocks + prefill.uncached_blocks
    here = decode.queued_blocks + decode.uncached_blocks * (1 + decode.requests)
    return there <= here
