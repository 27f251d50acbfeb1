"""Seeing a batch through an embed worker: choose one, and choose another if that one goes."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.link import WorkerLost
from baton.frontend.cluster.versions import LinkedWorker
from baton.frontend.dispatch.failover import Failover
from baton.frontend.dispatch.prepare import Rendering
from baton.frontend.dispatch.waiting import await_worker
from baton.frontend.telemetry.history import Record
from baton.frontend.telemetry.monitor import Monitor
from baton.frontend.text.encoder_inputs import MAX_TOKENS
from baton.runtime.cards import WorkerId
from baton.runtime.embeddings import EncoderInput, Vectors, vectors_from_wire
from baton.runtime.errors import Overloaded
from baton.runtime.settings.commands import FrontendSettings

_MOST_TOKENS = 2 * MAX_TOKENS  # In one worker's hands.
_SMALL_TOKENS = 4096  # Such a request is not refused for the tokens of large ones.


class EmbeddingDispatcher:
    """A worker's load is what this frontend has sent it and not had back."""

    def __init__(self, catalog: Catalog, monitor: Monitor, settings: FrontendSettings) -> None:
        self.catalog, self.monitor, self._settings = catalog, monitor, settings
        self._requests: Counter[WorkerId] = Counter()
        self._tokens: Counter[WorkerId] = Counter()

    async def run(self, rendering: Rendering[list[EncoderInput]], record: Record) -> Vectors:
        """Cancelling this cancels the work."""
        failover = Failover(self._settings.max_attempts, len(rendering.version.answering()))
        able = partial(self._able, rendering, failover)
        record.prompt_tokens = _count_tokens(rendering.rendered)
        with self.monitor.watching(None, record) as watch:
            while True:
                workers = await await_worker(self.catalog, rendering, record, failover, able)
                inputs, record.version = rendering.rendered, rendering.version.id
                record.prompt_tokens = num_tokens = _count_tokens(inputs)
                is_retry = failover.num_losses > 0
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
                        failover.note_loss(cause, stream.is_acknowledged, has_advanced=False)
                    else:
                        watch.encoded()
                        return vectors_from_wire(output.vectors, len(inputs))

    async def _able(
        self, rendering: Rendering[list[EncoderInput]], failover: Failover
    ) -> list[LinkedWorker] | None:
        longest = max(len(each.tokens) for each in rendering.rendered)
        able = [
            worker
            for worker in rendering.version.answering()
            if worker.card.model.max_model_len >= longest and not worker.link.is_quiet
        ]
        if len(able) < failover.workers_needed:
            return None
        is_retry = failover.num_losses > 0
        return able if is_retry else self._with_room(able, _count_tokens(rendering.rendered))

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


def _count_tokens(inputs: Sequence[EncoderInput]) -> int:
    return sum(len(each.tokens) for each in inputs)
