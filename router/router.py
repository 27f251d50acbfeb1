"""The router of one model. No I/O: it is told of workers and reports, and asked for plans."""

from dataclasses import dataclass, field
from random import Random

from baton.router.index import KvIndex
from baton.router.load import Booked, Booking
from baton.router.plan import Candidate, Plan, Prompt
from baton.router.policies import disaggregates, make_policy
from baton.runtime.cards import Fingerprint, Role, WorkerCard, WorkerId
from baton.runtime.errors import Unavailable
from baton.runtime.events import Report
from baton.runtime.settings import RouterSettings


@dataclass(slots=True)
class _Worker:
    card: WorkerCard
    booked: Booked = field(default_factory=Booked)
    partners: set[WorkerId] = field(default_factory=set)  # Those it can exchange blocks with.


class Router:
    def __init__(self, settings: RouterSettings, random: Random | None = None) -> None:
        self._disaggregation = settings.disaggregation
        self._policy = make_policy(settings, random or Random())
        self._index = KvIndex()
        self._workers: dict[WorkerId, _Worker] = {}

    @property
    def fingerprints(self) -> set[Fingerprint]:
        """Those under which a `Prompt` should name its blocks."""
        return {worker.card.model.fingerprint for worker in self._workers.values()}

    def add(self, card: WorkerCard) -> None:
        added = _Worker(card)
        for other in self._workers.values():
            if not card.obstacles_to_pairing(other.card):
                added.partners.add(other.card.id)
                other.partners.add(card.id)
        self._workers[card.id] = added

    def remove(self, worker: WorkerId) -> None:
        self._index.forget(worker)
        for partner in self._workers.pop(worker).partners:
            self._workers[partner].partners.remove(worker)

    def apply(self, worker: WorkerId, report: Report) -> None:
        if worker in self._workers:
            self._index.apply(worker, report)

    def plan(self, prompt: Prompt) -> Plan:
        overlaps = {key: self._index.overlaps(names) for key, names in prompt.names.items()}

        def candidates(role: Role) -> list[Candidate]:
            return [
                _candidate(worker, prompt, overlaps.get(worker.card.model.fingerprint, {}))
                for worker in self._workers.values()
                if worker.card.role == role and prompt.num_tokens < worker.card.model.max_model_len
            ]

        if not (decoders := candidates("decode")):
            raise Unavailable("no decode worker is ready for this request")
        decode = self._policy.choose(decoders)
        if self._disaggregation == "never" or decode.uncached_blocks == 0:
            return Plan(decode, None, decoders)
        partners = self._workers[decode.worker].partners
        prefillers = [other for other in candidates("prefill") if other.worker in partners]
        prefill = self._policy.choose(prefillers) if prefillers else None
        if prefill and not disaggregates(self._disaggregation, decode, prefill):
            prefill = None
        return Plan(decode, prefill, decoders + prefillers)

    def book(self, plan: Plan) -> Booking:
        """Count a fresh plan in later ones, until the booking is closed."""
        prefill = self._workers[plan.prefill.worker].booked if plan.prefill else None
        return Booking(plan, self._workers[plan.decode.worker].booked, prefill)


def _candidate(worker: _Worker, prompt: Prompt, overlaps: dict[WorkerId, int]) -> Candidate:
    # The decode worker always computes the last token itself.
    num_blocks = (prompt.num_tokens - 1) // worker.card.model.fingerprint.block_size
    cached = min(overlaps.get(worker.card.id, 0), num_blocks)
    return Candidate(
        worker=worker.card.id,
        role=worker.card.role,
        cached_blocks=cached,
        uncached_blocks=num_blocks - cached,
        queued_blocks=worker.booked.queued_blocks,
        active_blocks=worker.booked.active_blocks,
        requests=worker.booked.requests,
    )
