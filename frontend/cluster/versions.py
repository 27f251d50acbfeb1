"""One version of a model, and the workers that have it. A reply never leaves its version."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from baton.frontend.cluster.link import WorkerLink
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.runtime.cards import ModelCard, Peer, Role, WorkerCard, WorkerId
from baton.runtime.timing import now_ms


@dataclass(frozen=True, slots=True)
class LinkedWorker:
    card: WorkerCard
    link: WorkerLink


@dataclass(frozen=True, slots=True, weakref_slot=True)
class TextLayer:
    """Versions that differ only in their weights share one."""

    codec: ModelTokenizer
    digest: str  # Of the text files that the codec was made from.


class Version:
    def __init__(self, card: ModelCard, text: TextLayer) -> None:
        self.id, self.text = card.version(text.digest), text
        self.workers: dict[WorkerId, LinkedWorker] = {}
        self.names: set[str] = set()  # All that its workers have been given.
        # The card of the answering worker that takes least, so that any of them can be chosen.
        # It outlasts them, for the requests that wait for the next one.
        self.card = card
        self.is_ready = False  # Whether it has a ready decode or embed worker.
        self.lost_ms = -inf  # When it last ceased to be ready, or lost an answering worker.
        self.next_turn = 0.0  # Of a model's ready versions, the lowest gets the next request.
        self.chats = OrderedDict[int, None]()  # Hashes of those that it was chosen for lately.

    @property
    def codec(self) -> ModelTokenizer:
        return self.text.codec

    def answering(self) -> list[LinkedWorker]:
        """Its ready decode workers, or embed workers."""
        return [worker for worker in self.workers.values() if worker.link.status.answers]

    def roles(self) -> dict[WorkerId, Role]:
        """Of the workers that take new work."""
        statuses = ((id_, worker.link.status) for id_, worker in self.workers.items())
        return {id_: status.role for id_, status in statuses if status.state == "ready"}

    def count_responsive(self) -> int:
        """The answering workers that have not missed their heartbeats."""
        return sum(not worker.link.is_quiet for worker in self.answering())

    def longest_context(self) -> int:
        """Of any answering worker, or 0."""
        return max((worker.card.model.max_model_len for worker in self.answering()), default=0)

    def requests_per_worker(self) -> float:
        """Of a version that is ready."""
        workers = self.answering()
        return sum(worker.link.num_requests for worker in workers) / len(workers)

    def peer(self, worker: WorkerId) -> Peer | None:
        return self.workers[worker].card.peer if worker in self.workers else None

    def remove(self, worker: WorkerId) -> None:
        role = self.workers.pop(worker).link.status.role
        self.note_change()
        if role != "prefill":  # After a long drain, most supervisors start its successor only now.
            self.lost_ms = now_ms()

    def note_change(self) -> None:
        """Call it when a worker has come, or has changed its status."""
        cards = [worker.card.model for worker in self.answering()]
        if self.is_ready and not cards:
            self.lost_ms = now_ms()
        self.is_ready = bool(cards)
        self.card = min(cards, key=lambda card: card.max_model_len, default=self.card)

    def rebalance(self) -> None:
        """Move requests off the workers that no longer decode. With nowhere to go, they stay."""
        longest = self.longest_context()
        for worker in self.workers.values():
            if not worker.link.status.decodes:
                worker.link.hand_over(longest)
