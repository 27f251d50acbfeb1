"""Seeing a batch through an embed worker: choose one, and choose another if that one goes."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from baton.frontend.catalog import Catalog, LinkedWorker, ServedModel
from baton.frontend.failover import Failover
from baton.frontend.history import Record
from baton.frontend.link import WorkerLost
from baton.frontend.monitor import Monitor
from baton.frontend.text.inputs import MAX_TOKENS
from baton.runtime.cards import ModelCard, WorkerId
from baton.runtime.encoding import Input, Vectors, vectors_from_wire
from baton.runtime.errors import Overloaded, Unavailable
from baton.runtime.settings import Settings
from baton.runtime.timing import now_ms

_POLL_S = 0.02
_MOST_TOKENS = 2 * MAX_TOKENS  # In one worker's hands.
_SMALL_TOKENS = 4096  # Such a request is not refused for the tokens of large ones.


class EncodingDispatcher:
    """A worker's load is what this frontend has sent it and not had back."""

    def __init__(self, catalog: Catalog, monitor: Monitor, settings: Settings) -> None:
        self.catalog, self.monitor, self._settings = catalog, monitor, settings
        self._requests: Counter[WorkerId] = Counter()
        self._tokens: Counter[WorkerId] = Counter()

    async def run(
        self, model: ServedModel, card: ModelCard, inputs: Sequence[Input], record: Record
    ) -> Vectors:
        """`card` is the one that the inputs were written for. Cancelling this cancels the work."""
        lengths = [len(each.tokens) for each in inputs]
        record.prompt_tokens = num_tokens = sum(lengths)
        failover = Failover(self._settings.max_attempts, len(model.answering()))
        with self.monitor.watching(None, record) as watch:
            while True:
                workers = await self._able(model, card, max(lengths), failover)
                if not (is_retry := failover.num_losses > 0):
                    workers = self._with_room(workers, num_tokens)
                random.shuffle(workers)  # Or every frontend would favour the same idle one.
                worker = min(workers, key=lambda each: self._tokens[each.card.id])
                watch.sent_to_encoder(worker.card.id)
                with (
                    self._counted(worker.card.id, num_tokens),
                    worker.link.encode(
                        f"{record.id}.{record.attempts}", inputs, is_retry
                    ) as stream,
                ):
                    try:
                        output = await stream.next()
                    except WorkerLost as cause:
                        watch.interrupted(worker.card.id, "lost")
                        failover.note_loss(cause, stream.has_receipt, has_advanced=False)
                    else:
                        watch.encoded()
                        return vectors_from_wire(output.vectors, len(inputs))

    async def _able(
        self, model: ServedModel, card: ModelCard, longest: int, failover: Failover
    ) -> list[LinkedWorker]:
        """Waits if there is none, as while the only one restarts."""
        timeout_s = self._settings.failover_timeout
        deadline_ms = now_ms() + 1000 * timeout_s
        while not self.catalog.is_closed:
            model = self.catalog.successor(model)
            able = [
                worker
                for worker in model.answering()
                if worker.card.model.encodes_like(card)
                and worker.card.model.max_model_len >= longest
                and not worker.link.is_quiet
            ]
            if len(able) >= failover.workers_needed:
                return able
            if now_ms() >= deadline_ms:
                raise Unavailable(
                    f"no embed worker could take the request within {timeout_s:g} s "
                    "(--failover-timeout)"
                )
            await asyncio.sleep(_POLL_S)
        raise Unavailable("the frontend is stopping; send the request again")

    def _with_room(self, workers: list[LinkedWorker], num_tokens: int) -> list[LinkedWorker]:
        most_queued = self._settings.router.max_queued
        workers = [each for each in workers if self._requests[each.card.id] <= most_queued]
        if not workers:
            raise Overloaded(f"every embed worker has {most_queued} waiting (--max-queued)", 1)
        if num_tokens > _SMALL_TOKENS:
            workers = [w for w in workers if self._tokens[w.card.id] + num_tokens <= _MOST_TOKENS]
        if not workers:
            raise Overloaded(f"no embed worker may hold over {_MOST_TOKENS:,} tokens; try again", 5)
        return workers

    @contextmanager
    def _counted(self, worker: WorkerId, num_tokens: int) -> Iterator[None]:
        self._requests[worker] += 1
        self._tokens[worker] += num_tokens
        try:
            yield
        finally:
            self._requests[worker] -= 1
            self._tokens[worker] -= num_tokens
            if not self._requests[worker]:
                del self._requests[worker], self._tokens[worker]
