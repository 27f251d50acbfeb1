"""Runs each model's `FairQueue` in a frontend: it holds requests and counts their tokens."""

import asyncio
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary, ref

from baton.frontend.cluster.catalog import ServedModel
from baton.frontend.dispatch.shedding import Shedding
from baton.frontend.telemetry.history import RequestRecord
from baton.frontend.text.preprocess import PreparedChoice
from baton.router.fair_queue import FairQueue, QueuedRequest
from baton.router.plan import ALONE
from baton.runtime.cards import WorkerId
from baton.runtime.errors import Overloaded
from baton.runtime.timing import now_ms

# Held requests may fill this share of the connections. The rest are for callers under their share.
_HELD_CONNECTIONS = 0.75


class ModelQueue:
    def __init__(self, model: ServedModel) -> None:
        self.queue, self._model = FairQueue(), ref(model)

    def sync(self) -> None:
        """Follow the workers that come and go, and correct their counters, if that is due."""
        if now_ms() < self.queue.next_sync_ms or not (model := self._model()):
            return
        workers = {w.card.id: w for version in model.versions for w in version.serving_workers()}
        cards = [worker.card for worker in workers.values()]
        links = (link for version in model.versions for link in version.workers.values())
        prefill_cards = (link.card for link in links if link.status.role == "prefill")
        for id_, corrections in self.queue.sync(cards, prefill_cards, now_ms()).items():
            workers[id_].send_corrections(corrections)


class RequestQueues:
    def __init__(self, max_connections: int) -> None:
        self._max_open = _HELD_CONNECTIONS * max_connections
        self._queues = WeakKeyDictionary[ServedModel, ModelQueue]()
        self.shedding = Shedding()

    def shed(self, record: RequestRecord, priority: int) -> None:
        """Raise `Overloaded` for most of a flood. The router judges every urgent request."""
        if priority >= 0:
            self.shedding.check(_source_of(record), now_ms())

    @property
    def is_full(self) -> bool:
        return sum(each.queue.num_open for each in self._queues.values()) >= self._max_open

    def num_held(self, model: ServedModel) -> int:
        return self._queues[model].queue.num_held if model in self._queues else 0

    def of(self, model: ServedModel) -> ModelQueue:
        if model not in self._queues:
            self._queues[model] = ModelQueue(model)
        return self._queues[model]


class QueuePlace:
    """One request's place in its model's queue, which all of its choices share."""

    def __init__(
        self,
        queues: RequestQueues,
        model: ServedModel,
        record: RequestRecord,
        choices: Sequence[PreparedChoice],
    ) -> None:
        self._queues, self._model_queue = queues, queues.of(model)
        self.request_id, self._source = record.id, _source_of(record)
        self.released, self.share = asyncio.Event(), ALONE
        first, self._num_running = choices[0].request, len(choices)
        prompts = (each.request.prompt for each in choices if not each.request.sampling.choice)
        sizes = sum(map(len, prompts)), first.max_tokens, len(choices)
        self._request = QueuedRequest(record.caller, first.priority, *sizes, self.released.set)

    def take(self) -> None:
        self._model_queue.sync()
        self.share = self._model_queue.queue.add(self._request, now_ms(), self._queues.is_full)

    @contextmanager
    def being_judged(self) -> Iterator[None]:
        """Around the plan that admits or refuses the request."""
        try:
            yield
        except Overloaded as error:
            self._queues.shedding.note_refusal(self._source, error, now_ms())
            raise
        self._queues.shedding.note_admission(self._source)

    def charge(self, worker: WorkerId, num_tokens: int, is_finished: bool) -> None:
        """The place is free once the workers are done, however slowly the client reads."""
        self._model_queue.queue.charge(self._request, worker, num_tokens, now_ms())
        self._num_running -= is_finished
        if self._num_running:
            self._model_queue.sync()
        else:
            self.leave()

    def leave(self) -> None:
        self._model_queue.queue.remove(self._request, now_ms())
        self._model_queue.sync()


def _source_of(record: RequestRecord) -> Hashable:
    return record.model, record.caller.path
